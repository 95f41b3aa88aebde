"""More switches, as in rig_switches.py, for recurrent state.

evict       once a request is admitted, every state that may leave does, and free slots get noise

Each of these is a control, which takes one precaution away:

no_wait     the forward does not follow the restore of the state that it copies
unlocked    a request lets go of its hit's state as it is admitted
trusting    a snapshot is published although a forward in flight may have overwritten it
too_far     a snapshot beyond the answer's end is published as that of the last whole page
"""

from rig_switches import is_on

_STATES = "hiradix._planner.frontends.engine.states.EngineStates"


def install(hook):
    hook("hiradix.integrations.sglang._cache.HiradixCache.maybe_hand_to_session", _admit)
    hook("hiradix._runtime.streams.Streams.before_next_forward", _unless("no_wait"))
    hook(f"{_STATES}._may_be_overwritten", _unless("trusting"))
    hook(f"{_STATES}.last_snapshot", _last_snapshot)


def _unless(name):
    return lambda function, *arguments: not is_on(name) and function(*arguments)


def _admit(admit, cache, req):
    admit(cache, req)
    if is_on("unlocked"):
        cache.requests.slide(req.last_node, req.extend_end)
    if is_on("evict"):
        state = cache.token_to_kv_pool_allocator.state
        cache.requests.evict([0, state.slots.size])
        for slot in state.slots.free_slots:
            state.pool.mamba_cache.temporal[:, slot].normal_()


def _last_snapshot(find, states, request, req, limit, finished):
    if is_on("too_far"):
        return min(req.kv.mamba_last_track_seqlen or 0, limit) // states._size
    return find(states, request, req, limit, finished)
