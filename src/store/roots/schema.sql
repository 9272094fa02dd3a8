-- A folder of `layers/`, named by its id. One that no root has goes once no sandbox uses it.
CREATE TABLE IF NOT EXISTS layers (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE, -- stands for its content and for all beneath it
    org TEXT NOT NULL, -- who made it, and answers for it while no root has it
    bytes INTEGER NOT NULL,
    files INTEGER NOT NULL
) STRICT;

-- Images and snapshots.
CREATE TABLE IF NOT EXISTS roots (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    org TEXT NOT NULL, -- empty for a shared image
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    listed TEXT NOT NULL, -- its entry in a list, as JSON
    image TEXT NOT NULL, -- the settings of its image, as JSON, or null
    UNIQUE (org, kind, name)
) STRICT;

-- The layers of each root, from the lowest.
CREATE TABLE IF NOT EXISTS stacks (
    root INTEGER NOT NULL,
    position INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    PRIMARY KEY (root, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS stacks_by_layer ON stacks (layer);
