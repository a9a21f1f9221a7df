"""Several workers under Ray Train, which places and watches them.

They are joined by our own rendezvous rather than Ray's torch back end, whose store listens on every interface.
Ray is imported late, since a private one must have its loopback settings first.
"""

from dataclasses import replace
from functools import partial

from ..parallel.heartbeat import Heartbeat
from ..parallel.layout import ParallelConfig
from ..parallel.rendezvous import Member, Rendezvous, join
from ..parallel.topology import usable_cores
from ..serve_app.deploy.cluster import ray_at
from ..workers.core.errors import StartupError
from ..workers.engine.startup import pick_device
from .config import TrainingConfig
from .progress import showing_progress
from .prompts import Prompts
from .worker import Worker


def run_on_ray(config: TrainingConfig, prompts: Prompts | None, address: str | None) -> None:
    workers = config.num_workers
    engine = config.engine
    with ray_at(address, workers):
        import ray
        from ray.train.v2.api.config import RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from ray.train.v2.api.exceptions import TrainingFailedError

        from ..serve_app.deploy.replica.placement import cluster_gpus
        from ..workers.rank.actor import RUNTIME_ENV

        gpus = cluster_gpus()
        use_gpu = engine.device == "cuda" or (engine.device == "auto" and gpus > 0)
        cpus = (engine.cpu_threads or 1) if address else 1
        if not address:
            engine = replace(engine, cpu_threads=engine.cpu_threads or max(1, usable_cores() // workers))
            if use_gpu and gpus < workers:
                raise StartupError(f"--num-workers is {workers}, and this machine has {gpus} GPU(s)")
        config = replace(config, engine=replace(engine, device="cuda" if use_gpu else "cpu"))
        run_config = RunConfig(storage_path=str(config.work_dir / "ray"), worker_runtime_env=RUNTIME_ENV)
        trainer = DataParallelTrainer(
            partial(_work, config, [ray.put(prompts)]),
            scaling_config=ScalingConfig(
                num_workers=workers,
                use_gpu=use_gpu,
                resources_per_worker={"CPU": cpus} | ({"GPU": 1} if use_gpu else {}),
            ),
            run_config=run_config,  # type: ignore[arg-type]
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            raise StartupError(f"{_cause(error)}; the same command goes on from the last save") from None


def _work(config: TrainingConfig, shared_prompts: list) -> None:
    import ray
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    from ..workers.rank.actor import current_rank_info

    context = get_context()
    site = current_rank_info()
    rank = context.get_world_rank()
    one_machine = context.get_local_world_size() == config.num_workers
    rendezvous = None if rank else Rendezvous(site.host, one_machine)
    address = broadcast_from_rank_zero(rendezvous.address if rendezvous else "")
    member = Member(rank, site.host, site.node_id, pick_device(config.engine, site.gpu))
    mesh = join(address, ParallelConfig(1, config.num_workers), member, Heartbeat())
    with showing_progress():
        Worker(config, ray.get(shared_prompts[0]), mesh).run()


def _cause(error: Exception) -> str:
    """One that the user can mend goes before the failures that it caused in other workers."""
    failures = [getattr(failure, "_base_exc", failure) for failure in getattr(error, "worker_failures", {}).values()]
    return str(
        next((failure for failure in failures if isinstance(failure, StartupError)), f"a worker failed: {error}")
    )
