"""A command replaces its earlier output only while the user has not edited it."""

import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT

from gzsl.cli import main
from gzsl.errors import GzslError
from gzsl.inference import writers
from gzsl.inference.prediction_stream import Predictions

MODEL = ROOT / "tests/formats/1/model"
IMAGE = ROOT / "tests/formats/1/image.png"


def run_predict(output, *options):
    main(["predict", str(MODEL), str(IMAGE), "--top", "3", "-o", str(output), *options])


def edit_cell(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        labels = pa.array(["corrected", *table["predicted"].to_pylist()[1:]])
        pq.write_table(table.set_column(1, "predicted", labels), path)
    else:
        path.write_bytes(path.read_bytes().replace(b"image.png", b"other.png", 1))


def delete_last_row(path):
    if path.suffix == ".parquet":
        pq.write_table(pq.read_table(path).slice(0, 2), path)
    else:
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("edit", [edit_cell, delete_last_row])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_edited_predictions_are_rejected_before_any_image_is_read(edit, suffix, tmp_path):
    run_predict(output := tmp_path / f"predictions.{suffix}")
    original = output.read_bytes()
    edit(output)
    edited = output.read_bytes()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Predictions, "__iter__", lambda _: pytest.fail("images were read"))
        with pytest.raises(SystemExit, match=f"{output.name} exists.*edited.*--overwrite"):
            run_predict(output)
    assert output.read_bytes() == edited != original
    run_predict(output, "--overwrite")
    run_predict(output)
    assert output.read_bytes() == original
    assert list(tmp_path.iterdir()) == [output]


def test_edit_during_a_run_is_kept(tmp_path):
    run_predict(output := tmp_path / "predictions.csv")

    def generate_rows():
        yield {"path": "a.png"}
        output.write_text("corrected")

    with pytest.raises(GzslError, match="edited"):
        writers.save_predictions(generate_rows(), ["path"], "csv", output, overwrite=False)
    assert output.read_text() == "corrected"


def test_unwritable_state_directory_only_prevents_replacement(tmp_path, monkeypatch):
    (tmp_path / "state").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    run_predict(output := tmp_path / "predictions.csv")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_predict(output)


def test_edited_onnx_export_is_kept(tmp_path):
    output = tmp_path / "model.onnx"
    for _ in range(2):
        main(["onnx", str(MODEL), "-o", str(output)])
    graph = onnx.load(output)
    graph.doc_string = "edited"
    onnx.save(graph, output)
    with pytest.raises(SystemExit, match=r"edited.*--overwrite"):
        main(["onnx", str(MODEL), "-o", str(output)])
    assert onnx.load(output).doc_string == "edited"
