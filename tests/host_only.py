"""The calls that an engine with its own device cache makes on a planner."""

from hiradix._planner.owners.host_only import HostOnlyOwner
from hiradix._planner.planner import Planner
from hiradix._planner.request import Request


class HostOnly(Planner):
    def __init__(self, layout, shape, submit, **options):
        super().__init__(layout, HostOnlyOwner(), shape, submit, **options)

    def hit(self, key, start=0):
        """None if the engine, which has `start` pages, must ask again."""
        found = self.match(key)
        return None if self.must_wait(found, start) else found.hit

    def begin(self, key):
        found = self.match(key)
        request = Request(key, found, end=found.hit)
        assert self.restore(request) is None
        self.admit(request)
        return request

    def save(self, request, end, tables):
        if (pages := self.owner.computed(request, end, tables)) is not None:
            self.publish(request, pages)

    def end(self, request):
        self.finish(request)
        self.release(request)

    def load(self, key, start, tables):
        """Returns the hit, or the refusal."""
        request = Request(key, self.match(key), end=start)
        if refusal := self.restore(request, targets=self.owner.targets(request, tables)):
            return refusal
        self.admit(request)
        self.end(request)
        return request.end
