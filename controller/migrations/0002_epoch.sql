-- Raised by each controller that takes the store over. A write counts only while this is still the writer's own.
INSERT INTO settings VALUES ('epoch', '0');
