-- The rounds of upkeep look at every volume and template, and must not read the sandboxes for that.
CREATE INDEX volumes_and_templates ON things (kind, host) WHERE kind IN ('volume', 'template');
CREATE INDEX orders_by_subject ON orders (subject);

-- The sandbox that this one is a fork of, or the run, build or database that it is the machine of.
ALTER TABLE things ADD parent text COLLATE "C";
CREATE INDEX things_by_parent ON things (parent) WHERE parent IS NOT NULL;
