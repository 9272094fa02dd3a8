-- The index of the root beside this file, as release 0.1.0 wrote it in development mode. Its key is for tests only.
BEGIN TRANSACTION;
CREATE TABLE artifacts (run INTEGER NOT NULL, path TEXT NOT NULL, blob INTEGER NOT NULL UNIQUE,
                            bytes INTEGER NOT NULL, hash TEXT NOT NULL, executable INTEGER NOT NULL,
                            PRIMARY KEY (run, path)) STRICT, WITHOUT ROWID;
INSERT INTO "artifacts" VALUES(1,'.logs/op_1/log',1798549990149004,7,'sha256:c930f05933e72d8fc7b5565581bd1372189b731355121fb952bc19d9edd41e92',0);
INSERT INTO "artifacts" VALUES(1,'data/it''s größe.txt',1798549990149001,5,'sha256:b9e68e1bea3e5b19ca6b2f98b73a54b73daafaa250484902e09982e07a12e733',0);
INSERT INTO "artifacts" VALUES(1,'data/sales.csv',1798549990149000,21,'sha256:a437dc777aabe0f2da8de905a37c3905842f3da7a3dca9409621847120fcd67c',0);
INSERT INTO "artifacts" VALUES(1,'out/result',1798549990149005,5,'sha256:9ccbd3f1b19a1cdfd8d7c6ae48e9e822e2345f5be1a6187b19e41486c6941004',0);
INSERT INTO "artifacts" VALUES(1,'printed',1798549990149003,8,'sha256:8f521f0f3624853f48fafedc6205f0f45cfd4851d0e1ac7a615f2fd4b87ab4c5',0);
INSERT INTO "artifacts" VALUES(1,'tool',1798549990149002,20,'sha256:bf664cf84f00f6ed76164c8457fdeaf8e4dee547226e9ffcf8274e2d2246fed9',1);
INSERT INTO "artifacts" VALUES(2,'data/sales.csv',1798549990149006,12,'sha256:09233c3cf0cac2797507ce1d356a190e56ef886dde0eb2b4e0d98e4befd4212e',0);
CREATE TABLE garbage (blob INTEGER PRIMARY KEY) STRICT;
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE, used_ms INTEGER NOT NULL,
                       files INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0) STRICT;
INSERT INTO "runs" VALUES(1,'org_test/report',1798549990332,6,66);
INSERT INTO "runs" VALUES(2,'other/report',1798549990381,1,12);
CREATE TABLE states (name TEXT PRIMARY KEY, used_ms INTEGER NOT NULL,
                         max_bytes INTEGER NOT NULL, max_files INTEGER NOT NULL) STRICT, WITHOUT ROWID;
INSERT INTO "states" VALUES('org_test/only-state',1798549990346,1073741824,200000);
INSERT INTO "states" VALUES('org_test/report',1798549990282,1073741824,200000);
CREATE TABLE totals (runs INTEGER NOT NULL, files INTEGER NOT NULL, bytes INTEGER NOT NULL) STRICT;
INSERT INTO "totals" VALUES(2,7,78);
CREATE INDEX runs_by_use ON runs (used_ms);
CREATE INDEX states_by_use ON states (used_ms);
CREATE TRIGGER keep_totals AFTER UPDATE OF files, bytes ON runs BEGIN
        UPDATE totals SET runs = runs + (new.files > 0) - (old.files > 0),
                          files = files + new.files - old.files, bytes = bytes + new.bytes - old.bytes;
    END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',2);
COMMIT;
PRAGMA user_version = 1;
