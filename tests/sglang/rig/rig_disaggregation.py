"""A prefill server whose transfers move nothing, whichever engine its options name."""


def install(hook):
    hook("sglang.srt.disaggregation.utils.get_kv_class", _fake_class)


def _fake_class(get_class, backend, kind):
    if kind.name == "BOOTSTRAP_SERVER":
        return lambda **_: None
    fake = get_class(type(backend).FAKE, kind)
    fake.deferred_bootstrap = None  # The scheduler reads it, and only real managers have it.
    return fake
