"""What MLflow calls in an exported model."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from distlm.scoring.results import Columns
from distlm.scoring.scorer import Scorer, joined


@dataclass
class ServedModel:
    scorer: Scorer

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> Any:
        """From a pandas frame with one column of text to one with the results of `distlm score`."""
        scorer = replace(self.scorer, share_unknown=(params or {}).get("share_unknown", True))
        records = pa.array(texts.iloc[:, 0].tolist(), pa.large_string(), from_pandas=True)
        frame = (
            Columns()
            .table(joined(scorer.of_rows(records, split_lines=False)))
            .to_pandas()
            .set_index(texts.index)
        )
        if frame["perplexity"].isna().any():  # MLflow would answer NaN, which is not JSON
            frame["perplexity"] = frame["perplexity"].astype(object).where(frame["perplexity"].notna(), None)
        return frame
