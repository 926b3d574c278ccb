-- Each `record` is JSON. A column beside it exists for a constraint or an index.
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- The only table with secrets. `owner` is "controller" or an operation's ID.
CREATE TABLE secrets (owner TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (owner, name));

CREATE TABLE agents (id TEXT PRIMARY KEY, node_name TEXT UNIQUE, record TEXT NOT NULL);
CREATE TABLE users (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE tokens (id TEXT PRIMARY KEY, record TEXT NOT NULL);

CREATE TABLE operations (id TEXT PRIMARY KEY, started_ms BIGINT NOT NULL, finished_ms BIGINT, record TEXT NOT NULL);
CREATE INDEX operations_by_start ON operations (started_ms);
CREATE INDEX operations_by_finish ON operations (finished_ms);

CREATE TABLE runs (
    operation TEXT NOT NULL,
    node TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (operation, node)
);

CREATE TABLE steps (
    operation TEXT NOT NULL,
    node TEXT NOT NULL,
    step TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (operation, node, step)
);

CREATE TABLE audit (id TEXT PRIMARY KEY, at_ms BIGINT NOT NULL, record TEXT NOT NULL);
CREATE INDEX audit_by_time ON audit (at_ms);
