"""Event logs from files, public datasets or a synthetic generator, and their replay into Kafka."""
