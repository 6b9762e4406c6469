"""Writes this directory's fixtures. It runs on release 0.2.0 only, from the root of a checkout of it:

PYTHONPATH=processor:producers:. python PATH/TO/write.py
"""

import contextlib
import copy
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
from ripieno_producers.sending.ledger import Record

from ripieno import Recommender
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.client.partitions import Partitions
from ripieno.kafka.intake import log
from ripieno.local.broker import Broker
from ripieno.models.records import EVENT, TEST
from ripieno.pipeline.blocks import arms, codec, entries, parts
from ripieno.settings import Settings
from ripieno.settings.model import MEMBERS
from ripieno_producers import synthetic
from tests.kafka.support.deployment import QUICK, Deployment

OUTPUT_DIRECTORY, CHECKOUT = Path(__file__).resolve().parent, Path.cwd()
LEARNED_COUNT, LATER_COUNT = 3000, 4000
HIDDEN_LAYER_EVENT_COUNT = 110_000
WALL_CLOCK_MS = 1_750_000_000_000
DAY_MS = 86_400_000
MEMBER_PACKAGE = "shop_0_2_0"
SETTINGS = {
    "model.members": [*MEMBERS],
    "model.nodes": 2,
    "model.factors": 16,
    "events.weights": {"view": 1, "cart": 2, "purchase": 3},
    "events.seen_types": ["cart", "purchase"],
    "events.dislike_types": ["return"],
    "events.attribution_hours": 48,
    "rules.list_length": 12,
    "rules.seen_days": 20,
    "rules.idle_days": 3000,
    "rules.exclude_categories": ["Adult"],
    "rules.catalogue_only": True,
    "rules.placement": "home",
    "placements": {
        "home": {
            "variants": {
                "plain": {"share": 0.6},
                "boosted": {"share": 0.4, "boost": [{"where": ["price<20"], "by": 2}]},
            }
        },
        "offers": {
            "n": 8,
            "where": ["price<40"],
            "categories": ["Cooking", "Travel", "Music", "Fantasy"],
            "exclude": ["4"],
            "repeats": True,
            "at_most": {"brand": 2},
            "pin": [{"item": "1", "at": 2}],
            "explore": 0.25,
        },
    },
}


def generate_items(shop, learned, later):
    rng = np.random.default_rng(0)
    items = {row.pop("item"): row for row in shop.items.drop("expires").iter_rows(named=True)}
    centroids = {genre: rng.normal(size=8) for genre in synthetic.GENRES}
    for index, fields in enumerate(items.values()):
        fields["attributes"] = {
            "Price": 5 + index * 7 % 50,
            "brand": f"brand-{index % 9}",
            "tags": ["paper", f"tag-{index % 4}"],
        }
        fields["embedding"] = (centroids[fields["categories"][0]] + rng.normal(size=8) / 2).round(2).tolist()
        if index < 60:
            fields["parent"] = f"product-{index // 3}"
    popular = shop.events[:LEARNED_COUNT]["item"].value_counts().sort("count", "item", descending=True)
    items[popular["item"][0]]["available"] = False
    items[popular["item"][1]]["expires"] = learned[LEARNED_COUNT // 2]["ts"]
    items[popular["item"][2]]["categories"].append("Adult")
    items[popular["item"][3]]["expires"] = later[LATER_COUNT // 2]["ts"]
    return items


def add_impressions(events):
    """Precede every 8th event by an impression. Two in three contain the event's item."""
    for index, event in enumerate(events):
        if index % 8 == 0:
            items = [str(1 + index % 200), "external", *([event["item"]] if index % 3 else [])]
            variant = "plain" if int(event["user"]) % 2 else "boosted"
            fields = {"items": items, "ts": event["ts"] - 1, "placement": "home", "variant": variant}
            yield {"user": event["user"], "type": "shown", **fields}
        yield event


def generate_shop():
    shop = synthetic.generate(LEARNED_COUNT + LATER_COUNT, users=400, items=240, seed=2)
    events = shop.events.select("user", "item", "ts", "type").to_dicts()
    learned, later = events[:LEARNED_COUNT], events[LEARNED_COUNT:]
    items = generate_items(shop, learned, later)
    user_ids = list(dict.fromkeys(event["user"] for event in learned))
    users = {row.pop("user"): row for row in shop.users.iter_rows(named=True) if row["user"] in user_ids}
    for index, event in enumerate(learned):
        if index % 10 == 0:
            event["id"] = f"e{index // 10}"
        if event["type"] == "purchase":
            event["value"] = float(items[event["item"]]["attributes"]["Price"])
        if index % 100 == 48:
            event |= {"type": "return", "value": -5.0} if index % 200 == 48 else {"type": "dislike"}
    first_event, last_ts = learned[0], learned[-1]["ts"]
    learned = list(add_impressions(learned))

    for index, user in enumerate(user_ids[:20:2]):
        position, visitor = 1100 + 50 * index, f"anon-{index}"
        view = {"user": visitor, "ts": learned[position]["ts"], "type": "view"}
        visit = [view | {"item": str(10 + 7 * index + step)} for step in range(3)]
        learned[position:position] = [*visit, {"user": user, "type": "alias", "previous": visitor}]
    learned[2000:2000] = [
        {"user": user, "type": "forget", "ts": learned[2000]["ts"]} for user in user_ids[1:7:2]
    ]

    def create_view(user, item, ts=last_ts):
        return {"user": user, "item": item, "ts": ts, "type": "view"}

    impression = {"type": "shown", "items": ["20", "21"], "ts": last_ts}
    learned += [
        first_event,
        first_event | {"type": "scroll"},
        *(create_view("backfilled", str(30 + day), last_ts - (30 - day) * DAY_MS) for day in range(5)),
        *[impression | {"user": "crawler", "placement": "search"}] * 1002,
        impression | {"user": "undecided", "placement": "offers"},
        # Two accounts share a device, and one of them is erased.
        *(create_view(user, "40") for user in ("erased", "remaining")),
        *({"user": user, "type": "alias", "previous": "tablet"} for user in ("erased", "remaining")),
        {"user": user_ids[0], "type": "alias", "previous": "remaining"},
        {"user": "erased", "type": "forget", "ts": last_ts + 1},
        create_view("erased", "41"),
    ]
    return {
        "settings": SETTINGS,
        "items": items,
        "users": users,
        "learned": learned,
        "withdrawn": [f"withdrawn-{index}" for index in range(70)],
        "later": later,
    }


def train_model(shop, preset, settings):
    recommender = Recommender(preset, SETTINGS | settings)
    for item, fields in shop["items"].items():
        recommender.set_item(item, **fields)
    for user, attributes in shop["users"].items():
        recommender.set_user(user, attributes)
    for message in shop["learned"]:
        if message["type"] in ("alias", "forget", "shown"):
            arguments = {key: value for key, value in message.items() if key != "type"}
            getattr(recommender, message["type"])(**arguments)
        else:
            recommender.learn(**message)
    for item in shop["withdrawn"]:
        recommender.set_item(item, available=False)
    recommender.summary()
    return recommender


def list_requests(shop):
    """Each as the name of a method of `Recommender`, its first argument and its keyword arguments."""
    items = list(shop["items"])
    options = [
        {"placement": "home"},
        {"placement": "home", "variant": "boosted"},
        {"placement": "offers"},
        {"explain": True, "n": 4},
        {"repeats": "only"},
        {"categories": ["Mystery", "Romance"], "n": 100},
        {"where": ["price>=30", "tags=tag-1"]},
        {"where": ["title~the"], "exclude": items[:100]},
        {"candidates": [*items[:30], "unknown"]},
    ]
    for index, user in enumerate(list(shop["users"])[:20]):
        yield from (("recommend", user, keywords) for keywords in options)
        for method in ("for_cart", "for_history"):
            yield method, items[index * 5 : index * 5 + 3], {}
            yield method, items[index * 7 : index * 7 + 2], {"user": user}
        yield "similar", items[index * 11], {}


def write_model(name, recommender, users, later, requests=()):
    recommender.save("model")
    (OUTPUT_DIRECTORY / f"{name}.ripieno.xz").write_bytes(lzma.compress(Path("model").read_bytes()))
    return record_outputs(recommender, users, later, requests)


def record_outputs(recommender, users, later, requests=()):
    """The outputs of `recommender` before and after it learns the events in `later`."""
    users = [*users, "stranger"]
    expected = {
        "histories": {user: recommender.history(user) for user in users},
        "lists": {user: recommender.recommend(user) for user in users},
        "requests": [
            [method, argument, keywords, getattr(recommender, method)(argument, **keywords)]
            for method, argument, keywords in requests
        ],
        "summary": recommender.summary(),
    }
    for event in later:
        recommender.learn(**event)
    return expected | {"later_summary": recommender.summary()}


def list_non_default_fields(struct, prefix):
    """Yield each field's path, and whether its value differs from the default, recursively."""
    for name, default in msgspec.structs.asdict(type(struct)()).items():
        value = getattr(struct, name)
        if isinstance(value, msgspec.Struct):
            yield from list_non_default_fields(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value != default


def assert_metadata_is_covered(recommenders):
    """Each metadata field is non-default in some model. The release never writes those in `unused`."""
    fields = [
        field
        for recommender in recommenders
        for role in ("clusterer", "ranker", "evaluator")
        for field in list_non_default_fields(getattr(recommender._runner, role).metadata, role)
    ]
    uncovered = {path for path, _ in fields} - {path for path, is_set in fields if is_set}
    unused = r"\w+\.users\.dropped|ranker\.users\.free|ranker\.(categories|parents)\.(free|dropped)"
    assert all(re.fullmatch(unused, path) for path in uncovered), uncovered


def write_models(shop):
    default = train_model(shop, "default", {})
    members = default._runner.ranker.model.stack.members
    assert [name for name, member in members.items() if member.active] == [*MEMBERS]

    # This model also has fixed memberships, and a ring of event ids that has wrapped around.
    users = [*list(shop["users"])[::2], "absent"]
    rows = [{"user": user, "memberships": [0.2, 0.8][:: (-1) ** index]} for index, user in enumerate(users)]
    Path("memberships.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model.factors": 4, "model.members": ["nodes"], "rules.repeats": True}
    with mock.patch("ripieno.pipeline.ids.duplicates.WINDOW", 128):
        thesis = train_model(shop, "cluster-bagging", settings | {"model.memberships": "memberships.jsonl"})

    shutil.copytree(CHECKOUT / "examples/members/shop", MEMBER_PACKAGE)
    sys.path.append(str(Path.cwd()))
    members = ["trending", f"{MEMBER_PACKAGE}.members:Margin"]
    settings = {"model.nodes": 1, "model.members": members}
    custom = train_model(shop, "default", settings)

    # Loading sets the metadata's list of members.
    assert_metadata_is_covered([copy.deepcopy(default), thesis])
    users = [*shop["users"], "backfilled", "erased", "remaining"]
    return {
        "default": write_model("default", default, users, shop["later"], list_requests(shop)),
        "thesis": write_model("thesis", thesis, users, shop["later"]),
        "custom_member": write_model("custom_member", custom, users[:50], shop["later"]),
        "hidden_layer": write_hidden_layer_model(),
    }


def write_hidden_layer_model():
    """The hidden layer starts at 100,000 examples, so this model learns a longer log of its own."""
    shop = synthetic.generate(HIDDEN_LAYER_EVENT_COUNT + LATER_COUNT, users=300, items=100, seed=3)
    settings = {"model.nodes": 1, "model.factors": 4, "model.members": ["sequence"], "rules.repeats": True}
    recommender = Recommender(settings=settings)
    recommender.learn_frame(shop.events[:HIDDEN_LAYER_EVENT_COUNT].select("user", "item", "ts"))
    learner = recommender._runner.ranker.model.stack.members["sequence"].learner
    assert learner.reservoir.count > 100_000 and learner.hidden.outer.means.any()
    later = shop.events[HIDDEN_LAYER_EVENT_COUNT:].select("user", "item", "ts").to_dicts()
    return write_model("hidden_layer", recommender, shop.users["user"][:100], later) | {"later": later}


def write_records():
    """Every field has a value that is neither its default nor that of a neighbouring field."""

    def create_rows(*values):
        return np.array(values, np.uint32)

    def create_records(dtype):
        records = np.zeros(2, dtype)
        for index, name in enumerate(dtype.names):
            records[name] = [index % 2, 1 - index % 2] if dtype[name].kind == "b" else [index + 1, index + 21]
        return records

    impression = entries.Shown(("a", "b"), "home", "plain", 9000)
    arm = arms.Arm(
        "home", "plain", 1, 2, arms.Totals(3, 4, 5.5, {"buy": 6}), arms.Totals(7, 8, 9.5, {"buy": 10}), 11, 12
    )
    event_columns = np.array([1000, 2000]), np.array([3, 1], np.float32), np.array([True, False])
    block_parts = [
        entries.Events(
            ["u", "v"], ["a", ""], ["buy", None], [None, "e"], *event_columns, np.array([2.5, 0]),
            [None, impression],
        ),
        entries.ItemUpdate("a", "Tea", ("Drinks",), False, 5000, "p", {"price": 2.5, "tags": ("x",)}, (0.5,)),
        entries.UserUpdate("u", {"age": 31.0, "country": "PT"}, 6000),
        entries.Forget("u", 7000, 6500),
        entries.Erased("ab", 7001, 6501),
        entries.Alias("u", "v", 8000),
        entries.RulesUpdate(12, True, 30.0, 90.0, ("Adult",), False, "home"),
        entries.MembersUpdate(("nodes", "trending")),
        entries.PlacementsUpdate({"home": {"n": 5, "variants": {}}}),
        entries.Skipped("type", 3, "scroll"),
        parts.Named({"u": 1, "v": 2}, ["a", "b"], 3, 4),
        parts.Types(["buy"]),
        parts.Routed(7, create_records(EVENT), np.array([[2, 0]], np.uint8), np.array([[False, True]])),
        parts.Merged(1, 2),
        parts.Forgotten(create_rows(2)),
        parts.Dropped(create_rows(3)),
        parts.Clusters([5], [[1, 2]]),
        parts.Votes(np.array([[0, 1], [0, 1]], np.uint32), create_rows(1, 2), np.array([3, 4], np.float32)),
        parts.Predictions(
            create_records(TEST), np.arange(40, dtype=np.uint32).reshape(2, 20), np.eye(2, dtype=bool),
            ["trending_30", "nodes"],
        ),
        parts.Report({"clusters": []}),
        parts.Outcomes({0: arm, 1: None}),
    ]  # fmt: skip
    assert {type(part) for part in block_parts} == {
        entries.Events,
        *entries.Change.__args__,
        *parts.Derived.__args__,
    }
    state = log.IntakeState(
        offset=14,
        shape=log.shape_of(Settings()),
        inputs={"shop.events": {0: 9}},
        topic_ids={"shop.events": "ab"},
        rules={"list_length": 12},
        unsaved=15,
        dead_letters=16,
        recent=[log.DeadLetter("user is missing", "shop.events", 17, 8)],
        members=("nodes", "trending"),
        settings={"rules": {"list_length": 12}},
        erasures=["shop.erasures"],
    )
    marker = snapshots.Marker(4, 5, [snapshots.Array("rows", "<i8", (2,), [99])], 6, "0.2.0 x86-64", 2)
    records = {
        "block": codec.encode(codec.Block(4, block_parts)),
        "envelope": log.seal(log.Envelope(4, 2, True, "intake", 3, state, log.Fragment(5, 6, 7))),
        "marker": marker.record()[1],
        "replay": msgspec.json.encode(Record(1, "ab", "orders.csv", 2, 3, [4], "cd", 5, "ef")),
    }
    for name, data in records.items():
        (OUTPUT_DIRECTORY / name).write_bytes(data)


def write_examples():
    for page in ("python", "measuring"):
        text = (CHECKOUT / f"docs/{page}.md").read_text(encoding="utf-8")
        examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        (OUTPUT_DIRECTORY / f"{page}.doctest").write_text("\n".join(examples), encoding="utf-8")
    text = (CHECKOUT / "docs/members.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (OUTPUT_DIRECTORY / "check_member.txt").write_text(example.replace("shop.", f"{MEMBER_PACKAGE}."))
    shutil.copyfile(CHECKOUT / "examples/members/shop/members.py", OUTPUT_DIRECTORY / "members.txt")


def write_app(broker, app, shop):
    """In the app `killed`, roles are killed from the last to the first, so each inbox has unread blocks."""
    settings = QUICK | SETTINGS | {"kafka.checkpoint_events": 2000}
    with Deployment(broker.address, app, Path(app).absolute(), settings) as deployment:
        names, partitions = deployment.names, Partitions(deployment.settings)
        for topic, table in ((names.items, shop["items"]), (names.users, shop["users"])):
            for key, value in table.items():
                deployment.send([value], topic, key=key)
        deployment.send([b"not JSON", *shop["learned"][:1200]])
        workers = deployment.start()
        deployment.summary(1000)
        for item in shop["withdrawn"]:
            deployment.send([None], names.items, key=item)
        deployment.send(shop["learned"][1200:2900])
        deployment.summary(2400)
        remaining = shop["learned"][2900:]

        def is_caught_up(last_block, end_offset):
            rows = [row for row in deployment.watch.status()["stages"] if deployment.running(row["role"])]
            offset = log.read_end(deployment.settings)[0].intake.inputs[names.events][0]
            return (
                offset == end_offset and not any(row["lag"] for row in rows) and rows[0]["block"] > last_block
            )

        for index, worker in enumerate(reversed(workers)):
            last_block = deployment.watch.status()["stages"][0]["block"]
            deployment.send(remaining[index * 110 : None if index == 4 else index * 110 + 110])
            deployment.until(partial(is_caught_up, last_block, partitions.held(names.events).stop))
            if app == "killed":
                worker.kill()
        deployment.stop()
        if app == "stopped":
            command = ["backup", "backup", "--brokers", broker.address, "--app", app]
            subprocess.run([sys.executable, "-m", "ripieno", *command], check=True)
        for topic in (names.events, names.items, names.users):
            deployment.configure(topic, {"cleanup.policy": "delete"})
            partitions.trim(topic, 0, partitions.held(topic).stop)
            deployment.configure(topic, {"cleanup.policy": "delete" if topic == names.events else "compact"})


def remove_owner(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def write_kafka(shop):
    """Return the outputs of the backup, which is of the app `stopped`."""
    with Broker(Path("kafka").absolute(), properties={"log.index.size.max.bytes": 4096}) as broker:
        for app in ("stopped", "killed"):
            write_app(broker, app, shop)
    with tarfile.open(OUTPUT_DIRECTORY / "kafka.tar.xz", "w:xz", preset=9) as archive:
        archive.add("kafka/data", "data", filter=remove_owner)
    (OUTPUT_DIRECTORY / "backup.ripieno.xz").write_bytes(lzma.compress(Path("backup").read_bytes()))
    return record_outputs(Recommender.load("backup"), list(shop["users"])[:50], shop["later"])


if __name__ == "__main__":
    # Child processes start in the temporary directory.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        str(CHECKOUT / name) for name in ("processor", "producers", "")
    )
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_examples()
        write_records()
        shop = generate_shop()
        with mock.patch("ripieno.recommender._now", lambda: WALL_CLOCK_MS):
            shop["expected"] = write_models(shop)
        shop["expected"]["backup"] = write_kafka(shop)
    (OUTPUT_DIRECTORY / "shop.json.xz").write_bytes(lzma.compress(json.dumps(shop).encode()))
