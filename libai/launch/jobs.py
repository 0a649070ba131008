"""Where this launcher stands in a job that SLURM, torchrun or Kubernetes has spread over hosts."""

import os
import subprocess
from collections.abc import Mapping

from libai.errors import ConfigError
from libai.launch.terminal import tell

_APART = "For separate runs, set NODE=1."
# SLURM numbers its own steps, such as the shell of `salloc`, from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def place_in_job(env: Mapping[str, str]) -> dict[str, str]:
    """Defaults for NODE, NODE_RANK, ADDR and PORT. A user who sets NODE has taken charge, and gets none."""
    if env.get("NODE", "").strip():
        return {}
    # The innermost starter comes first: torchrun may itself run under srun or in a pod.
    if "TORCHELASTIC_RUN_ID" in env:
        _require_one_per_host("torchrun", _count(env, "LOCAL_WORLD_SIZE"), "--nproc-per-node=1")
        return _beside_master(env, "GROUP_WORLD_SIZE", "GROUP_RANK")
    if "PET_NNODES" in env and "PET_NODE_RANK" in env:  # Kubeflow's pods
        return _beside_master(env, "PET_NNODES", "PET_NODE_RANK")
    if "SLURM_JOB_ID" in env and _count(env, "OMPI_COMM_WORLD_SIZE") == 1:
        return _in_slurm(env)
    sizes = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", *["WORLD_SIZE"] * ("KUBERNETES_SERVICE_HOST" in env)]
    if size := next((name for name in sizes if _count(env, name) > 1), None):
        raise ConfigError(
            f"{size}={env[size]}, so this command seems to be one of several in a job. Start it once on each host, "
            f"with NODE (the number of hosts), NODE_RANK (this one's, from 0) and ADDR (host 0's address). {_APART}"
        )
    if "JOB_COMPLETION_INDEX" in env:
        tell("This pod of an indexed job trains alone. To join the pods, set NODE, NODE_RANK and ADDR.")
    return {}


def _count(env: Mapping[str, str], name: str) -> int:
    return int(env[name]) if env.get(name, "").isdecimal() else 1


def _require_one_per_host(starter: str, most_on_a_host: int, remedy: str) -> None:
    if most_on_a_host > 1:
        raise ConfigError(
            f"{starter} has started this command several times on a host, and each would start N ranks. "
            f"Give {starter} {remedy}, and LiBai the number of ranks on each host as N. {_APART}"
        )


def _beside_master(env: Mapping[str, str], hosts: str, host: str) -> dict[str, str]:
    if env.get(hosts, "1") == "1":
        return {}
    address = env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR")
    if not address:
        raise ConfigError(f"{hosts}={env[hosts]}, but there is no MASTER_ADDR. Set NODE, NODE_RANK and ADDR.")
    port = max(_count(env, "MASTER_PORT"), _count(env, "PET_MASTER_PORT"))
    # The job's own port is where torchrun's agents meet.
    return dict(NODE=env[hosts], NODE_RANK=env.get(host, ""), ADDR=address, PORT=str(port + 1) * (port > 1))


def _in_slurm(env: Mapping[str, str]) -> dict[str, str]:
    step = _count(env, "SLURM_STEP_ID")
    if "SLURM_STEP_NODELIST" not in env or step >= _FIRST_SPECIAL_STEP:
        if (hosts := _count(env, "SLURM_JOB_NUM_NODES")) > 1:
            tell(
                f"This run uses one of the job's {hosts} hosts. For all, start it with `srun --ntasks-per-node=1`."
            )
        return {}
    hosts = _count(env, "SLURM_STEP_NUM_NODES")
    _require_one_per_host("srun", -(-_count(env, "SLURM_STEP_NUM_TASKS") // hosts), "--ntasks-per-node=1")
    if hosts == 1:
        return {}
    first = _scontrol("show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
    # A node's name in SLURM need not be a name on the network.
    address = _scontrol("show", "node", first).partition("NodeAddr=")[2].split()[0]
    # Jobs and steps that share a host get different ports, all below the ephemeral range.
    port = 20000 + (_count(env, "SLURM_JOB_ID") * 31 + step) % 10000
    return dict(NODE=str(hosts), NODE_RANK=env.get("SLURM_NODEID", ""), ADDR=address, PORT=str(port))


def slurm_job() -> str:
    return os.environ.get("SLURM_JOB_ID", "")


def was_requeued() -> bool:
    return bool(slurm_job()) and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue() -> None:
    tell(f"Putting job {slurm_job()} back in SLURM's queue.")
    _scontrol("requeue", slurm_job())


def _scontrol(*words: str) -> str:
    try:
        return subprocess.run(["scontrol", *words], check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        remedy = (
            "Submit it again with --resume." if words[0] == "requeue" else "Set NODE, NODE_RANK and ADDR."
        )
        raise ConfigError(f"`scontrol {' '.join(words)}` failed: {cause.strip()}. {remedy}") from None
