"""Alternating least squares, by the `implicit` library."""

import numpy as np
from scipy.sparse import csr_matrix

from ruleagent.core.arrays import Floats
from ruleagent.core.errors import DivergedError, missing_extra
from ruleagent.core.random_streams import generator
from ruleagent.data.events import Interactions
from ruleagent.models.base import Embeddings, RefitSettings, TuningSpace


class AlsSettings(RefitSettings):
    model: str = "als"
    dimension: int = 64
    iterations: int = 15
    regularisation: float
    # A pair counts as much as `1 + confidence * weight` empty cells.
    confidence: float

    def fit(self, data: Interactions, weights: Floats, key: int) -> Embeddings:
        from implicit.cpu.als import AlternatingLeastSquares
        from implicit.recommender_base import ModelFitError

        matrix = csr_matrix(data.matrix(weights))
        matrix.data = 1 + np.float32(self.confidence) * matrix.data
        solver = AlternatingLeastSquares(
            factors=self.dimension,
            regularization=self.regularisation,
            iterations=self.iterations,
            num_threads=1,
            random_state=generator(key, "initial"),
        )
        try:
            solver.fit(matrix, show_progress=False)
        except ModelFitError as error:
            raise DivergedError(f"ALS diverged: {error}") from None
        return Embeddings(solver.user_factors, solver.item_factors)

    def obstacle(self, data: Interactions) -> str | None:
        return missing_extra("implicit", "als")


ALS_SPACE = TuningSpace(
    AlsSettings(regularisation=30, confidence=10),
    {"regularisation": (1, 3, 10, 20, 30, 50, 100, 200, 500, 1000), "confidence": (1, 3, 10, 20, 40, 80)},
)
