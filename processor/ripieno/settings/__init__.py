"""The settings schema: every setting with its default and valid range."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from ripieno.settings.http import HttpSettings
from ripieno.settings.inputs import InputTopic
from ripieno.settings.kafka import KafkaSettings
from ripieno.settings.model import ModelSettings
from ripieno.settings.placements import Placements
from ripieno.settings.rules import EventSettings, Rules
from ripieno.settings.section import Section


class Settings(Section):
    """The root of the settings. `model_fields_set` of each section holds the keys that the user gave."""

    brokers: str = "127.0.0.1:9092"
    """Comma-separated Kafka bootstrap servers."""
    app: str = Field("ripieno", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
    """Prefix of the app's topic and consumer group names."""
    preset: str = "default"
    """Named set of `model` values, which the other sources override."""
    state_dir: Path | None = None
    """Directory for the workers' local copy of the checkpoints."""
    rankers: int = Field(1, ge=1, le=64)
    """Number of ranker instances. Users are partitioned among them."""
    model: ModelSettings = ModelSettings()
    rules: Rules = Rules()
    events: EventSettings = EventSettings()
    placements: Placements = Field({})
    inputs: tuple[InputTopic, ...] = ()
    kafka: KafkaSettings = KafkaSettings()
    http: HttpSettings = HttpSettings()

    @property
    def metadata_topics(self) -> set[str]:
        """The names of the `inputs` topics that contain only items or users, and no events."""
        event_topics = {input_topic.topic for input_topic in self.inputs if input_topic.kind == "events"}
        return {input_topic.topic for input_topic in self.inputs} - event_topics

    @model_validator(mode="after")
    def _validate_published_placement(self) -> Self:
        if self.rules.placement not in (None, *self.placements):
            raise ValueError(f"rules.placement: there is no table [placements.{self.rules.placement}]")
        return self
