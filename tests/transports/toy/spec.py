from epautotune.space.settings import OPS, Pair
from epautotune.space.target import NUM_SMS, Knob, Rule, Transport


class Toy(Transport):
    name, title = "toy", "the toy"
    knobs = (NUM_SMS, Knob("lanes", "Lanes"), Knob("depth"))
    rules = Transport.rules | {("lanes",): (Rule("lanes", lambda t, s: s.lanes <= s.depth, lambda t, s: "too wide"),)}

    def default(self, target, deepep=None):
        return Pair(*(self.setting(op, num_sms=2, lanes=1, depth=7) for op in OPS))

    def built_in_axes(self, target, deepep, op):
        return {"num_sms": (2,), "lanes": (2, 5)}


TRANSPORT = Toy()
