"""The pipeline stages, in processing order: `clusterer`, `node`, `ranker`, `evaluator`."""
