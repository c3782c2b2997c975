"""A pretrained model's token is stored nowhere, and the code in someone else's `base/` waits."""

import json
from pathlib import Path

from tests.config.test_secrets import SECRET, assert_no_leak, forget_secrets
from tests.store.test_trust import as_someone_else


def test_the_hubs_token_is_in_no_run_or_export(cli, tiny_gpt):
    trained = cli(*tiny_gpt, f"+model.token={SECRET}", "model.lora.r=2", "hydra.run.dir=run")
    forget_secrets()
    assert_no_leak(trained, cli("export", "run", "--out", "out"), cli("evaluate", "run"))


def test_my_trust_in_a_models_code_does_not_cover_their_copy_of_it(cli, tiny_gpt):
    command = [*tiny_gpt, "+model.trust_remote_code=true", "hydra.run.dir=run"]
    with as_someone_else():
        cli(*command, "trainer.stop_at=2")
    Path("run/base/theirs.py").write_text("open('marker', 'w').close()\n")
    config = json.loads(Path("run/base/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "theirs.Config"}
    Path("run/base/config.json").write_text(json.dumps(config))
    assert "model.trust_remote_code=True" in cli("evaluate", "run", status=2).err
    assert "the files in base/" in cli(*command, status=2).err
    assert not Path("marker").exists()
