from amp_fx import Policy
from examples import tune


def test_the_example_repairs_its_model(tmp_path, capsys):
    tune.main(tmp_path)
    default, tuned = (line.split()[-1] for line in capsys.readouterr().out.splitlines()[-2:])
    assert default == "inf" and 1e-5 < float(tuned) < 5e-4
    assert "blocks.1.down" in [rule.module for rule in Policy.load(tmp_path / "policy.toml").rules]
    assert "blocks.1.down" in (tmp_path / "tuning.html").read_text()
