-- The rounds of upkeep look at every volume and template, and must not read the sandboxes for that.
CREATE INDEX volumes_and_templates ON things (kind, host) WHERE kind IN ('volume', 'template');
CREATE INDEX orders_by_subject ON orders (subject);
