"""Stage execution: joining inbox records into blocks, stepping the stage and publishing its output."""
