def test_a_search_saves_models_that_other_commands_open(thinner, files, tmp_path, clock):
    line = "search net.py:cnn --data train.npz --eval-data test.npz -o found --steps 2"
    assert "--trials 40" in thinner(line).err
    report = thinner(f"{line} --trials 1 --json").json
    score = thinner("eval found/trials/0001 --model net.py:cnn --data test.npz --json").json
    assert score["value"] == report["trials"][1]["score"]["value"]
    assert "report.html" in thinner(f"{line} --trials 1").out and (tmp_path / "found/report.html").exists()
    assert "Its seed was 0 and is now 1" in thinner(f"{line} --trials 1 --seed 1").err
