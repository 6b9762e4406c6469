"""The models: learners, user clustering, members and stackers. They operate on arrays, and do no I/O."""
