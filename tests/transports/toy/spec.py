from epautotune.space.settings import OPS, Pair
from epautotune.space.target import NUM_SMS, Knob, Transport


def lane_rules(target, setting):
    if setting.lanes > setting.depth:
        yield "lanes", "too wide"


class Toy(Transport):
    name, title = "toy", "the toy"
    knobs = (NUM_SMS, Knob("lanes", "Lanes"), Knob("depth"))
    rules = Transport.rules | {("lanes",): lane_rules}

    def default(self, target, deepep=None):
        return Pair(*(self.setting(op, num_sms=2, lanes=1, depth=7) for op in OPS))

    def built_in_axes(self, target, deepep, op):
        return {"num_sms": (2,), "lanes": (2, 5)}


TRANSPORT = Toy()
