from hiradix._cli import main

main()
