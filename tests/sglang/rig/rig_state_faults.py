"""More switches, as in rig_switches.py, for recurrent state.

evict       once a request is admitted, every state that may leave does, and free slots get noise

Each of these is a control, which takes one precaution away:

no_wait     the forward does not follow the restore of the state that it copies
unlocked    a request lets go of its hit's state as it is admitted
trusting    a snapshot is published although a forward in flight may have overwritten it
too_far     a snapshot beyond the answer's end is published as that of the last whole page
"""

from unittest import mock

from rig_switches import is_on

_INTEGRATION = "hiradix.integrations.sglang"


def install(hook):
    hook(f"{_INTEGRATION}._cache.HiradixCache.maybe_hand_to_session", _admit)
    hook(f"{_INTEGRATION}._streams.Streams.before_next_forward", _unless("no_wait"))
    hook(f"{_INTEGRATION}._states.States._may_be_overwritten", _unless("trusting"))
    hook(f"{_INTEGRATION}._states.States.last_snapshot", _last_snapshot)
    hook(f"{_INTEGRATION}._states.States.resume", _resume)


def _unless(name):
    return lambda function, *arguments: not is_on(name) and function(*arguments)


def _admit(admit, cache, req):
    admit(cache, req)
    if is_on("unlocked"):
        cache.planner.slide(req.last_node, req.extend_end)
    if is_on("evict"):
        state = cache.token_to_kv_pool_allocator.state
        cache.owner.evict_tokens([0, state.slots.size])
        for slot in state.slots.free_slots:
            state.pool.mamba_cache.temporal[:, slot].normal_()


def _last_snapshot(find, states, req, request, limit):
    if is_on("too_far"):
        return min(req.kv.mamba_last_track_seqlen or 0, limit) // states._size
    return find(states, req, request, limit)


def _resume(resume, states, *arguments):
    with mock.patch.object(states, "_canary", None if is_on("race") else states._canary):
        resume(states, *arguments)
