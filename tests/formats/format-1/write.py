"""Writes this folder's fixtures. It runs on release 0.1.0 only, from a checkout of that release:

PYTHONPATH=processor:producers:. python PATH/TO/write.py
"""

import json
import lzma
import shutil
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from ripieno.kafka.broker import Broker
from ripieno.kafka.partitions import Partitions
from tests.kafka.deployment import QUICK, Deployment

from ripieno import Recommender
from ripieno.kafka import log, snapshots
from ripieno.pipeline import blocks, entries, parts
from ripieno.settings import Settings
from ripieno_producers import synthetic

HERE = Path(__file__).parent
LEARNED, LATER = 3000, 20_000
SETTINGS = {
    "events.weights": {"view": 1, "buy": 3},
    "events.seen_types": ["buy"],
    "rules.list_length": 12,
    "rules.seen_days": 400,
    "rules.idle_days": 3000,
    "rules.exclude_categories": ["Adult"],
}


def generated():
    shop = synthetic.generate(LEARNED + LATER, users=1500, items=240, seed=1)
    events = [
        {"user": user, "item": item, "ts": ts, "type": "view" if at % 4 == 0 else "buy"}
        for at, (user, item, ts) in enumerate(shop.events.select("user", "item", "ts").iter_rows())
    ]
    learned, later = events[:LEARNED], events[LEARNED:]
    for at, event in enumerate(learned[::10]):
        event["id"] = f"e{at}"
    items = {row.pop("item"): row for row in shop.items.drop("expires").iter_rows(named=True)}
    popular = shop.events[:LEARNED]["item"].value_counts().sort("count", "item", descending=True)["item"]
    items[popular[0]]["available"] = False
    items[popular[1]]["expires"] = learned[LEARNED // 2]["ts"]
    items[popular[2]]["categories"].append("Adult")
    items[popular[3]]["expires"] = later[LATER // 2]["ts"]
    present = list(dict.fromkeys(event["user"] for event in learned))
    users = {row.pop("user"): row for row in shop.users.iter_rows(named=True) if row["user"] in present}
    for at, user in enumerate(present[:20:2]):
        visit = [learned[1000 + 7 * at + step] | {"user": f"anon-{at}", "id": None} for step in range(3)]
        learned[1100 + 50 * at : 1100 + 50 * at] = [
            *visit,
            {"user": user, "type": "alias", "previous": f"anon-{at}"},
        ]
    learned[2000:2000] = [{"user": user, "type": "forget"} for user in present[1:7:2]]
    learned += [learned[0], learned[0] | {"type": "scroll"}]
    return {"settings": SETTINGS, "items": items, "users": users, "learned": learned, "later": later}


def write_model(name, data, preset, settings):
    recommender = Recommender(preset, SETTINGS | settings)
    for item, fields in data["items"].items():
        recommender.set_item(item, **fields)
    for user, attributes in data["users"].items():
        recommender.set_user(user, attributes)
    for message in data["learned"]:
        if message["type"] == "alias":
            recommender.alias(message["user"], message["previous"])
        elif message["type"] == "forget":
            recommender.forget(message["user"])
        else:
            recommender.learn(**message)
    with tempfile.TemporaryDirectory() as folder:
        recommender.save(Path(folder, "model"))
        (HERE / f"{name}.ripieno.xz").write_bytes(lzma.compress(Path(folder, "model").read_bytes()))
    ranker, users = recommender._runner.ranker, [*data["users"], "stranger"]
    expected = {
        "histories": {user: ranker.history(user) for user in users},
        "lists": {user: recommender.recommend(user) for user in users},
        "summary": recommender.summary(),
    }
    for event in data["later"]:
        recommender.learn(**event)
    return expected | {"later_summary": recommender.summary()}


def write_blocks():
    rows, flags = np.array([1, 2], np.uint32), np.array([True, False])
    times, weights = np.array([1000, 2000]), np.array([1, 3], np.float32)
    lists = np.arange(40, dtype=np.uint32).reshape(2, 20)
    every_part = [
        entries.Events(["u", "v"], ["a", "b"], ["buy", None], [None, "e"], times, weights, flags),
        entries.ItemUpdate("a", "Tea", ("Drinks",), False, 5000),
        entries.UserUpdate("u", {"age": 31.0, "country": "PT"}),
        entries.Forget("u"),
        entries.Alias("u", "v"),
        entries.RulesUpdate(12, True, 30.0, 90.0, ("Adult",)),
        entries.Skipped("type", 3),
        parts.Named({"u": 1, "v": 2}, ["a", "b"], 3, 3),
        parts.Routed(
            7, rows, rows, times, times + 1, weights, flags, np.array([[1, 0]], np.uint8), flags[None]
        ),
        parts.Joined(1, 2),
        parts.Forgotten(rows),
        parts.Clusters([5], [[1, 2]]),
        parts.Voted(np.array([[0, 1], [0, 1]], np.uint32), rows, weights),
        parts.Predictions(
            np.array([7, 8]),
            rows,
            rows,
            flags,
            np.array([0, 3], np.uint8),
            lists,
            np.eye(2, 19, 6, bool),
            lists,
        ),
        parts.Report({"clusters": []}),
    ]
    (HERE / "block").write_bytes(blocks.encode(blocks.Block(4, every_part)))
    letter = log.DeadLetter("user is missing", "shop.events", 0, 8)
    state = log.IntakeState(
        4, log.shape_of(Settings()), {"shop.events": {0: 9}}, {"shop.events": "ab"}, {}, 5, 1, [letter]
    )
    (HERE / "envelope").write_bytes(log.seal(log.Envelope(4, 2, True, "intake", 0, state)))
    marker = snapshots.Marker(4, 5, [snapshots.Array("rows", "<i8", (2,), [99])], 6)
    (HERE / "marker").write_bytes(marker.record()[1])


def write_app(broker, app, folder, data):
    """In the app `killed`, roles die from the last to the first, so each inbox has blocks that wait."""
    with Deployment(broker.address, app, folder / app, QUICK | SETTINGS) as deployment:
        names = deployment.names
        for topic, table in ((names.items, data["items"]), (names.users, data["users"])):
            for key, value in table.items():
                deployment.send([value], topic, key=key)
        deployment.send(data["learned"][:1200])
        workers = deployment.start()
        deployment.summary(1000)
        deployment.send(data["learned"][1200:2500])
        deployment.summary(2400)
        rest = data["learned"][2500:]

        def caught_up(head, end):
            rows = [row for row in deployment.watch.status()["stages"] if deployment.running(row["role"])]
            taken = log.read_end(deployment.settings)[0].intake.inputs[names.events][0]
            return taken == end and not any(row["lag"] for row in rows) and rows[0]["block"] > head

        for turn, worker in enumerate(reversed(workers)):
            head = deployment.watch.status()["stages"][0]["block"]
            deployment.send(rest[turn * 110 : None if turn == 4 else turn * 110 + 110])
            end = Partitions(deployment.settings).held(names.events).stop
            deployment.until(partial(caught_up, head, end))
            if app == "killed":
                worker.kill()
        deployment.stop()
        partitions = Partitions(deployment.settings)
        for topic in (names.events, names.items, names.users):
            admin = partitions._admin
            set_policy(admin, topic, "delete")
            partitions.trim(topic, 0, partitions.held(topic).stop)
            set_policy(admin, topic, "delete" if topic == names.events else "compact")


def set_policy(admin, topic, policy):
    entry = ConfigEntry("cleanup.policy", policy, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()


def write_kafka(data):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with Broker(folder / "kafka", properties={"log.index.size.max.bytes": 4096}) as broker:
            for app in ("stopped", "killed"):
                write_app(broker, app, folder, data)

        def anonymous(entry):
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            return entry

        with tarfile.open(folder / "kafka.tar.xz", "w:xz", preset=9) as archive:
            archive.add(folder / "kafka" / "data", "data", filter=anonymous)
        shutil.move(folder / "kafka.tar.xz", HERE)


if __name__ == "__main__":
    data = generated()
    data["expected"] = {
        "default": write_model("default", data, "default", {}),
        "thesis": write_model("thesis", data, "cluster-bagging", {"model.factors": 4, "model.nodes": 2}),
    }
    (HERE / "shop.json.xz").write_bytes(lzma.compress(json.dumps(data).encode()))
    write_blocks()
    write_kafka(data)
