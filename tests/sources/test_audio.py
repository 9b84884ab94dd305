from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from tests.sources.tiny import batches, labels_of, loaded_cnn, save_listener, state_length, tone, write
from thinner.core.errors import DataError
from thinner.sources import audio
from thinner.sources.huggingface import describe_tokenizer, rebuild_tokenizer
from thinner.sources.loaded import LoadedModel
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions

pytest.importorskip("duckdb")
pytest.importorskip("soundfile")


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return open_model(save_listener(tmp_path_factory.mktemp("writer"), "writes"), DataOptions())


def own_model(**options):
    model = nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Linear(4, 2))
    return LoadedModel(model, DataOptions.parse(sample_rate=16000, **options))


def transcripts(path, loaded):
    return [label for batch in batches(path, loaded, "evaluation") for label in batch.labels]


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.WAV", 44100, 2), ("a.flac", 8000, 1)])
def test_other_rates_and_stereo_give_the_same_sound(tmp_path, name, rate, channels):
    (clean,) = batches(tone(tmp_path / "clean.wav"), own_model())
    (other,) = batches(tone(tmp_path / name, rate=rate, channels=channels), own_model())
    assert other.args[0].shape == (1, 8000)
    torch.testing.assert_close(other.args[0][0, 50:-50], clean.args[0][0, 50:-50], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "files",
    [
        {"test/1/a.txt": "\ufeffGood,\r\nfilm\r\n", "test/1/b.c.txt": "bad", "test/notes.txt": "stray"},
        {"test/metadata.csv": 'File Name;Transcription\n1\\b.c.wav;bad\n1/a.wav;"Good, film"\ngone.wav;x\n'},
        {"metadata.csv": 'path,text\ntest/1/a,"Good, film"\n./test/1/b.c,bad\ntrain/a.wav,other\n'},
        {"test/1/metadata.jsonl": '{"file":"a.wav","text":"Good, film"}\n{"path":"b.c.wav","text":"bad"}'},
        {"test/1/1.trans.txt": "a Good, film\nb.c bad\n"},
    ],
)
def test_transcripts_as_users_keep_them(tmp_path, writer, files):
    for name in ("test/1/a.wav", "test/1/b.c.wav", "train/a.wav"):
        tone(tmp_path / name)
    assert labels_of(tmp_path, writer) is None
    for name, content in files.items():
        write(tmp_path / name, content)
    assert transcripts(tmp_path, writer) == ["Good, film", "bad"]
    assert labels_of(tmp_path, writer, "fitting") is None


def test_a_table_names_or_holds_the_recordings(tmp_path, writer):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    clip = tone(tmp_path / "clips" / "a.wav")
    table = arrow.table({"audio": [{"bytes": clip.read_bytes(), "path": "x"}], "sentence": ["good"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    (expected,) = batches(clip, writer)
    for file in (tmp_path / "a.parquet", write(tmp_path / "a.tsv", "path\ttext\nclips/a.wav\tgood\n")):
        (batch,) = batches(file, writer, "evaluation")
        assert batch.labels == ["good"] and torch.equal(batch.tensors[0], expected.tensors[0])
    with pytest.raises(DataError, match=r"no file .*b\.wav, which line 3 of"):
        batches(write(tmp_path / "a.csv", "path,text\nclips/a.wav,good\nb.wav,bad"), writer)


def test_a_long_recording_is_divided_unless_it_has_a_transcript(tmp_path, writer):
    tone(tmp_path / "a.wav", seconds=2.5)
    assert batches(tmp_path, writer, "evaluation")[0].kwargs["input_features"].shape == (3, 8, 100)
    write(tmp_path / "a.txt", "good")
    assert batches(tmp_path, writer, "fitting")[0].size == 3
    with pytest.raises(DataError, match=r"a\.wav lasts 2\.5 s, but the model hears at most 1 s"):
        batches(tmp_path, writer, "evaluation")


def test_subfolders_are_a_classifiers_classes(tmp_path):
    tone(tmp_path / "no" / "a.wav")
    tone(tmp_path / "yes" / "a.wav", seconds=0.7)
    assert labels_of(tmp_path, own_model(classes="yes,no")) == [1, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "good"}, r"no transcript for .*b\.wav"),
        ({"metadata.csv": "file_name,text\nc.wav,good"}, "no transcript for any recording"),
        ({"metadata.csv": "file_name,text\na.wav,good", "a.txt": "bad"}, "second, different transcript"),
        ({"z.wav": "RIFF"}, r"Cannot read the recording in .*z\.wav"),
    ],
)
def test_mistakes_are_found_before_any_batch_is_drawn(tmp_path, writer, files, message):
    tone(tmp_path / "a.wav")
    tone(tmp_path / "b.wav")
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(DataError, match=message):
        batches(tmp_path, writer, "evaluation")


def test_data_and_model_must_be_of_one_kind(tmp_path, writer):
    with pytest.raises(DataError, match="--sample-rate"):
        batches(tone(tmp_path / "a.wav"), loaded_cnn())
    with pytest.raises(DataError, match="takes 16000 Hz"):
        batches(tmp_path, replace(writer, options=DataOptions(sample_rate=8000)))
    with pytest.raises(DataError, match="takes sound"):
        batches(write(tmp_path / "text" / "a.txt", "good"), writer)


def test_a_tokenizer_of_letters_decodes_alike_once_saved(tmp_path):
    tokenizer = open_model(save_listener(tmp_path, "spells"), DataOptions()).tokenizer
    for each in (tokenizer, rebuild_tokenizer(*describe_tokenizer(tokenizer))):
        assert each.decode([6, 7, 7, 5, 2, 3], skip_special_tokens=True, group_tokens=False) == "GOOD A"


@pytest.mark.parametrize("seed", range(12))
def test_the_pieces_of_a_recording_are_all_of_it(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(audio, "_WINDOW_SECONDS", 1)
    random = np.random.default_rng(seed)
    wave = random.integers(-(2**14), 2**14, size=(random.integers(2000, 70000), 1 + seed % 2), dtype=np.int16)
    file = tmp_path / ["a.wav", "a.aiff", "a.flac", "piped.flac"][seed // 3]
    pytest.importorskip("soundfile").write(file, wave, 16000)
    if file.stem == "piped":
        state_length(file, 0)
    pieces = [batch.args[0][0] for batch in batches(file, own_model())]
    assert max(map(len, pieces)) <= 16000
    torch.testing.assert_close(torch.cat(pieces), torch.from_numpy(wave.mean(1) / 2**15).float())


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_spectrogram_model_hears_all_of_a_long_clip(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_mel_bins": 16, "max_length": 100}
    config = transformers.ASTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, **sizes
    )
    model, processor = (
        transformers.ASTForAudioClassification(config),
        transformers.ASTFeatureExtractor(**sizes),
    )
    loaded = LoadedModel(model, DataOptions(classes=("no", "yes")), processor=processor)
    tone(tmp_path / "no" / "a.wav", seconds=1.015)  # the 100 frames end here
    tone(tmp_path / "yes" / "a.wav", seconds=2.5)
    assert labels_of(tmp_path, loaded) == sorted(labels_of(tmp_path, loaded, "fitting")) == [0, 1, 1, 1]
