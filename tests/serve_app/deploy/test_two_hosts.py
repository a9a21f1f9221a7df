"""Two Ray nodes with addresses of their own, in network namespaces."""

import json
import os
import shutil

import pytest

from tests.clusters import ROOT, cluster_of_two_hosts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2"),
]


def test_the_cluster_benchmark_as_a_job_with_a_tp_group_across_the_hosts(tiny_model, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": f"ab{n} " * 6}) for n in range(8)))
    command = ["--working-dir", ROOT, "--", "python", "-m", "outrider", "bench", "cluster", tiny_model]
    command += ["--ray-address", "auto", "--cpu-threads", "1", "--max-num-batched-tokens", "32", "--max-tokens", "24"]
    command += ["--layout", "tp=2", "--layout", "tp=3,placement_timeout=1", "--layout", "num_replicas=2"]
    command += ["--speculative-config", json.dumps({"model": str(tiny_model), "adaptive": False, "tree_depth": 3})]
    command += ["--dataset", tmp_path / "prompts.jsonl", "--concurrency", "1,4", "--request-rate", "20"]
    command += ["--extra-body", '{"ignore_eos": true}', "--output", tmp_path / "bench.json"]
    with cluster_of_two_hosts(cpus=1) as cluster:
        log = cluster.job("submit", *command, status=1)
        assert "1 layout(s) failed" in log and "Traceback" not in log.partition("Wrote ")[2], log

    sweep = json.loads((tmp_path / "bench.json").read_text())
    (head, worker), (split, too_large, replicas) = sweep["nodes"], sweep["layouts"]
    assert (sweep["format_version"], head["address"], worker["address"]) == (1, "192.0.2.1", "192.0.2.2")
    assert (head["requests_sent"], worker["requests_sent"]) == (64, 32)  # one stream cannot be shared
    assert sorted(*split["rank_nodes"]) == sorted([head["id"], worker["id"]])
    assert sorted(replicas["rank_nodes"]) == sorted([[head["id"]], [worker["id"]]])
    assert "needs 3 CPU(s)" in too_large["error"] and len(split["rounds"]) == len(replicas["rounds"]) == 3
    for done in split["rounds"] + replicas["rounds"]:
        on, off, accepted = done["speculation_on"], done["speculation_off"], done["acceptance"]["accepted_at_depth"]
        assert (on["output_tokens"], off["output_tokens"], off["tokens_per_step"]) == (8 * 24, 8 * 24, 1)
        # The server's counters against the replies' own: a step gives one token, and one more for each accepted draft.
        assert sum(accepted) == round(8 * 24 * (1 - 1 / on["tokens_per_step"])) > 0
        assert done["acceptance"]["drafts"] >= accepted[0] >= accepted[-1]
    assert "192.0.2.2" in (tmp_path / "bench.html").read_text()
