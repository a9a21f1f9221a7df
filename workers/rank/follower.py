"""A TP rank other than the first. It carries out that rank's plans, and decides nothing."""

from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ...parallel.sync import StepSync
from ...parallel.transport import Transport
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.scheduler_output import SchedulerOutput
from ..engine.loading import NewGraphBackend, Overrides
from ..engine.startup import load_rank
from ..runner.model_runner import LaunchedStep, ModelRunner


class Follower:
    def __init__(self, runner: ModelRunner, mesh: Mesh) -> None:
        self.runner = runner
        self._sync = StepSync(mesh)
        self._heartbeat = mesh.heartbeat

    def run(self) -> None:
        while True:
            self.step()

    def step(self) -> LaunchedStep:
        """Sleeps until there is one. It need not wait for the device, which keeps all that the next step needs."""
        with self._heartbeat.resting():
            self._sync.wake(has_work=False, wait=True)
        packed, passes = self._sync.follow()
        return self.runner.launch(SchedulerOutput.unpack(packed), passes)


def start_follower(
    config: EngineConfig,
    checkpoint: Checkpoint,
    mesh: Mesh,
    ops: Ops | None = None,
    new_graph_backend: NewGraphBackend | None = None,
    transport: Transport | None = None,
) -> Follower:
    overrides = Overrides(ops=ops, new_graph_backend=new_graph_backend)
    return Follower(load_rank(config, checkpoint, mesh, overrides, transport).runner, mesh)
