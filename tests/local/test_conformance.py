from trainctl.testing import Conformance


class TestLocal(Conformance):
    pass
