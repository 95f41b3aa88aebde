from hiradix.cli import main

main()
