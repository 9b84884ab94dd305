import sys

import torch

from thinner.core.memory import MappedFiles


def test_released_tensors_keep_their_values_also_where_they_were_changed(tmp_path):
    values = torch.arange(2.0**22)
    values.numpy().tofile(tmp_path / "values")
    mapped, own = torch.from_file(str(tmp_path / "values"), shared=False, size=len(values)), values.clone()
    mapped[5] = values[5] = own[5] = -1
    files = MappedFiles()
    files.release([mapped[3:], own])
    assert torch.equal(mapped, values) and torch.equal(own, values)
    if sys.platform == "linux":
        assert [any(t.data_ptr() in span for span in files.spans) for t in (mapped, own)] == [True, False]
