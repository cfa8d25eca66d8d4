import time

from epautotune.transports.all_to_all.backend import AllToAll


class Toy(AllToAll):
    def _exchange(self, rows, sent, received, longest, setting, dtype):
        if setting.lanes != {"dispatch": 3, "combine": 5}[setting.op]:
            time.sleep(0.03)
        return super()._exchange(rows, sent, received, longest, setting._replace(swept=(("nvl_chunk", 0),)), dtype)


BACKEND = Toy
