from tests.support.jobs import run_job

PROGRAM = """if True:
    import torch, syncnorm
    x = torch.arange(8.0).view(2, 4)
    torch.testing.assert_close(syncnorm.SyncBatchNorm(4, eps=0).eval()(x), x)
"""


def test_ranks_start_together_on_a_cold_cache_and_a_later_job_compiles_nothing(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    cold, warm = (run_job(ranks, "-c", PROGRAM, env=environment) for ranks in (3, 1))
    assert (cold.returncode, warm.returncode) == (0, 0), cold.stdout + warm.stdout
    assert "data saved" in cold.stdout
    assert "data loaded" in warm.stdout
    assert "data saved" not in warm.stdout
