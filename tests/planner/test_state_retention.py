"""Which recurrent states are kept when not all of them fit."""

from recurrent import serve, state_cache
from support import prompt


def crowd_out(cache, count):
    """Each of these leaves one state, which is newer than all before it."""
    for tag in range(100, 100 + count):
        serve(cache, prompt(tag, 5))


def test_states_inside_a_prompt_stay_while_there_is_room_and_leave_first():
    with state_cache(states=10, host=0) as cache:
        serve(cache, older := prompt(1, 9))
        serve(cache, tokens := prompt(2, 25), chunk=8)
        assert [cache.match(tokens[:end]).hit for end in (9, 17, 25)] == [8, 16, 24]
        crowd_out(cache, 5)
        assert [cache.match(tokens[:end]).hit for end in (9, 17, 25)] == [0, 0, 24]
        assert cache.match(older).hit == 8


def test_a_turn_supersedes_the_states_of_the_turns_before_it():
    with state_cache(states=10, host=0) as cache:
        serve(cache, older := prompt(1, 9))
        turns = [prompt(2, 25)[:end] for end in (9, 17, 25)]
        assert [serve(cache, turn).hit for turn in turns] == [0, 8, 16]
        crowd_out(cache, 5)
        assert [cache.match(turn).hit for turn in (older, *turns)] == [8, 0, 0, 24]


def test_the_state_at_a_branch_point_is_not_superseded():
    with state_cache(states=12, host=0) as cache:
        shared = prompt(1, 16)
        for tag in (2, 3, 4):  # The second might be a next turn that parts early.
            serve(cache, shared + prompt(tag, 9))
        serve(cache, turn := shared + prompt(4, 9) + prompt(5, 9))
        crowd_out(cache, 6)
        assert [cache.match(tokens).hit for tokens in (shared + prompt(6, 9), turn)] == [16, 24]


def test_turns_that_part_before_the_end_of_a_prompt_come_to_resume_there():
    with state_cache(tokens=1024, states=32, host=0) as cache:
        history, missed = prompt(1, 80), []
        for turn in range(6):
            shared = len(history) - 24
            missed.append(shared - serve(cache, history + prompt(10 + turn, 9)).hit)
            history = history + prompt(20 + turn, 24)
        assert missed[1] > 0 and missed[3:] == [0, 0, 0]
