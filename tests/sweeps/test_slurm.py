"""A real one-node Slurm, in namespaces of its own: nothing else can reach it, and it ends with the test."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, read_csv

CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# Slurm resolves no IPv4 address unless there is one beside 127.0.0.1.
CLUSTER = 'hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && slurmctld && slurmd && "$@"'
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]


def can_run_slurm():
    installed = all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "unshare", "ip")))
    return installed and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_run_slurm(), reason="needs root and Debian's slurmctld, slurmd, slurm-client and iproute2")
def test_the_same_list_runs_as_a_job_array(clean, tmp_path):
    (tmp_path / "slurm.conf").write_text(CONFIG.format(folder=tmp_path))
    out = tmp_path / "my 'runs'"
    sweep = ["--dataset", clean, "--methods", "rf", "--seeds", "0", "--targets", "pen", "nowhere", "post", "--out", out]
    done = subprocess.run(
        [*ISOLATED, "sh", "-c", CLUSTER, "sh", "bash", ROOT / "run_all.sh", *sweep, "--slurm"],
        env=os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PYTHON": sys.executable},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert "1 of 3 run(s) failed" in done.stderr
    assert "no domain 'nowhere'" in done.stderr
    assert done.returncode == 1
    assert len(list(out.glob("slurm/*/task-*.log"))) == 3
    assert [row["target"] for row in read_csv(out / "report/runs.csv")] == ["pen", "post"]
