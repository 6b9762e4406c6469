"""The ranker's model, and the buffers with which its stage and its service rank."""
