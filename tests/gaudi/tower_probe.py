"""The bed's probe, which can also count what a tower costs inside a server."""

from collections import Counter

from habana_frameworks.bed import counters

from tests.gaudi.probe import Probe


class TowerProbe(Probe):
    def watch_tower(self, name):
        tower = self.get_model().get_submodule(name)
        self.new_in_tower = Counter()

        def before(*call):
            self.new_in_tower.subtract(counters.shapes() | {"reads": counters.reads()})

        def after(*call):
            self.new_in_tower.update(counters.shapes() | {"reads": counters.reads()})

        tower.register_forward_pre_hook(before)
        tower.register_forward_hook(after)

    def tower_costs(self):
        """Reads, and by op the shapes that this process first met inside the tower."""
        return dict(+self.new_in_tower)
