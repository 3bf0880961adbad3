"""The tests' pools of ranks, on the simulated GPU."""

from tests.simulated_gpu.launch import variables
from tests.simulated_gpu.settings import Settings
from tests.support.ranks import Ranks, environment

MOST_RANKS = 4


class SimulatedRanks(Ranks):
    """A call fails if any rank has had a race or has mixed up devices, whatever the function made of that."""

    def __init__(self, make_folder):
        self.faults_file = make_folder("simulated_gpu") / "faults"
        inherited = environment(OMP_WAIT_POLICY="PASSIVE")  # offload starts threads, which would spin for a core
        super().__init__(make_folder, variables(Settings(str(self.faults_file), MOST_RANKS), inherited))

    def __call__(self, count, function, **arguments):
        self.faults_file.write_text("")
        results = super().__call__(count, function, **arguments)
        if faults := self.faults_file.read_text():
            self.end(count)  # a process reports each fault once, so the next test needs new ones
            raise AssertionError(f"The simulated GPU found:\n{faults}")
        return results
