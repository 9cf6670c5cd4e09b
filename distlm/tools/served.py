"""MLflow calls this class to score text with an exported model."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from distlm.config.schema import ReadingConfig
from distlm.errors import UserError
from distlm.scoring.scorer import Scorer, join_scores
from distlm.tools.filtering.results import Columns


@dataclass
class ServedModel:
    scorer: Scorer

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> Any:
        """Score a list, or a frame's only column or its column `text`, as `distlm score` does."""
        texts = _column(texts)
        scorer = replace(self.scorer, share_unknown=(params or {}).get("share_unknown", True))
        records = pa.array(texts.tolist(), pa.large_string(), from_pandas=True)
        scores = join_scores(scorer.of_rows(records, ReadingConfig()))
        frame = Columns().table(scores).to_pandas().set_index(texts.index)
        for name in frame.columns[frame.isna().any()]:  # MLflow would answer NaN, which is not valid JSON.
            frame[name] = frame[name].astype(object).where(frame[name].notna(), None)
        return frame


def _column(given: Any) -> Any:
    if isinstance(given, dict):
        given = {name: pd.Series(values, dtype=object) for name, values in given.items()}
    frame = pd.DataFrame([given] if isinstance(given, str) else given, dtype=object)
    if "text" not in frame and frame.shape[1] > 1:
        raise UserError(f"name one column text; they are {', '.join(map(str, frame))}")
    column = frame["text"] if "text" in frame else frame.squeeze(axis=1) if frame.size else pd.Series([])
    if not all(isinstance(each, str) for each in column.dropna()):
        raise UserError("every text must be a string or null")
    return column
