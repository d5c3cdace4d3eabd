"""Manages databases with the unmodified pandastack client, and connects to them with psycopg and asyncpg."""

import asyncio
import os

import asyncpg
import psycopg
import pytest
from pandastack import Client
from pandastack.exceptions import NotFoundError, PandastackError

assert os.environ["PANDASTACK_API"].startswith("http://127.0.0.1:")
client = Client()
databases = client.databases


def query(url, statement):
    with psycopg.connect(url) as connection:
        return connection.execute(statement).fetchone()[0]


async def query_and_time_out(url):
    connection = await asyncpg.connect(url)
    with pytest.raises(TimeoutError):
        await connection.execute("SELECT pg_sleep(3000)", timeout=1)
    count = await connection.fetchval("SELECT count(*) FROM notes WHERE note = $1", "é")
    await connection.close()
    return count


source = databases.create(label="shop", size="1g", cpu=2)
url = source["connection_url"]
assert databases.connection(source["id"])["connection_url"] == url
with psycopg.connect(url) as connection:
    connection.execute("CREATE TABLE notes (note text)")
    with connection.cursor().copy("COPY notes FROM STDIN") as copy:
        for _ in range(100_000):
            copy.write_row(["é"])
assert asyncio.run(query_and_time_out(url)) == 100_000

clone = databases.clone(source["id"], label="copy")
assert clone["cloned_from"] == source["id"] and clone["password"] != source["password"]
assert (
    query(clone["connection_url"], "WITH gone AS (DELETE FROM notes RETURNING 1) SELECT count(*) FROM gone") == 100_000
)
assert query(url, "SELECT count(*) FROM notes") == 100_000
assert [(one["label"], one["password"]) for one in databases.list()] == [("shop", None), ("copy", None)]

assert client._request("POST", f"/databases/{source['id']}/hibernate")["status"] == "hibernated"
databases.wake(source["id"])
assert databases.wait_until_ready(source["id"])["connection_url"] == url
assert databases.update(source["id"], always_on=True)["always_on"] is True

new_url = databases.reset_credentials(source["id"])["connection_url"]
assert query(new_url, "SELECT 1") == 1
with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
    psycopg.connect(url)

with pytest.raises(PandastackError, match="`target_time` is not served"):
    databases.clone(source["id"], target_time="2026-08-06T09:30:00Z")
with pytest.raises(PandastackError, match="`failover` is not served"):
    databases.failover(source["id"])

for database in [source, clone]:
    databases.delete(database["id"])
with pytest.raises(NotFoundError):
    databases.get(source["id"])
