import math
from typing import Annotated

import typer

from distlm.cli.arguments import one_of
from distlm.errors import UserError

_WEIGHTS = ("fitted", "half", "binned")


def command(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL MODEL", help="Two model folders, run folders or ARPA files."),
    ] = None,
    fit: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Prepared data: it gives the vocabulary, and fits any weights."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="MODEL", help="The model folder to write.")] = None,
    weights: Annotated[
        str,
        typer.Option(
            metavar="|".join(_WEIGHTS), help="One fitted weight, 0.5, or one for each frequency of context."
        ),
    ] = _WEIGHTS[0],
) -> None:
    """Mix two models into one.

    \b
    Example:
      distlm mix runs/first models/kn5 --fit data/corpus --out models/mixed
    """
    if len(models or ()) != 2 or not fit or not out:
        raise UserError("give two models, data and a folder: distlm mix MODEL MODEL --fit DATA --out MODEL")
    one_of("weights", weights, _WEIGHTS)

    import numpy as np

    from distlm.corpus.dataset import Dataset
    from distlm.model_folder import new_model_folder
    from distlm.scoring.loading import open_model
    from distlm.scoring.mixture import FITTED_TOKENS, Mixture
    from distlm.scoring.perplexity import metered
    from distlm.store.folder import Folder
    from distlm.tables import Column, as_text

    data, folder, places = Dataset(Folder(fit)), new_model_folder(out), list(map(Folder, models or ()))
    cure = "make both models and DATA with one vocabulary, as prepare's vocab.source gives"
    parts = [open_model(place, data, cure) for place in places]
    mixture = Mixture.equal(parts, data if weights == "binned" else None)
    if weights == "half":
        mixture.save(folder)
        return print(f"{folder}: half {places[0]}, and half {places[1]}")

    held_out = data.to_fit_on(mixture.order, FITTED_TOKENS)
    mixture.save_parts(folder)  # now, as a run that is still training will replace its weights
    by_part = np.hstack([mixture.by_part(each) for each in metered(held_out.in_chunks(), held_out.size)])
    mixture.fit(by_part, held_out)
    mixture.commit(folder)
    spans = [dict.fromkeys(f"{end:.2f}" for end in (min(each), max(each))) for each in mixture.weights.T]
    rows = [
        {"model": str(place), "weight": " to ".join(span), "perplexity": math.exp(min(-logs.mean(), 700))}
        for place, span, logs in zip(
            [*places, folder], [*spans, {}], [*by_part, mixture.combined(by_part, held_out)], strict=True
        )
    ]
    columns = [
        Column("model", "model"),
        Column("weight", "weight"),
        Column("perplexity", "validation", ".2f"),
    ]
    print(as_text(rows, columns))
