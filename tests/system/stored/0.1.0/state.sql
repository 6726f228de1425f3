BEGIN TRANSACTION;
CREATE TABLE cursors (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
INSERT INTO "cursors" VALUES('main','','{"since":1798918465.3817222,"position":"[\"300520fcd9208d2e\",20,2187641,1798918465382827020,[1,5],[],[\"BOARD-3.md\"]]","synced":true}');
CREATE TABLE cycles (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
INSERT INTO "cycles" VALUES('main','imp','{"cycle":1,"item_id":"BOARD-4","before":0,"recent":{"BOARD-4":1}}');
CREATE TABLE decisions (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL,
    at REAL AS (json_extract(doc, '$.at')) STORED,
    PRIMARY KEY (grp, id)
);
INSERT INTO "decisions" VALUES('','1798918465.455-00000000','{"at":1798918465.4549744,"prefix":"IMP","what":"on duty","why":"cycle 1 is open as BOARD-4"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918465.455-00000001','{"at":1798918465.4553683,"key":"main/BOARD-1","prefix":"IMP","what":"claim","why":"Round the totals (it carries `agent/ready`)"}');
INSERT INTO "decisions" VALUES('main/BOARD-2','1798918465.455-00000002','{"at":1798918465.4554453,"key":"main/BOARD-2","prefix":"IMP","what":"claim","why":"Pick a queue (it carries `agent/ready`)"}');
INSERT INTO "decisions" VALUES('main/BOARD-3','1798918465.491-00000003','{"at":1798918465.4911835,"key":"main/BOARD-3","prefix":"IMP","what":"claim","why":"Drop the old table (it carries `agent/ready`)"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918465.516-00000004','{"at":1798918465.5160656,"key":"main/BOARD-1","prefix":"IMP","what":"queued","why":"the claim stands, at epoch 1"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918465.516-00000005','{"at":1798918465.5161872,"key":"main/BOARD-1","prefix":"IMP","what":"working","why":"a slot is free"}');
INSERT INTO "decisions" VALUES('main/BOARD-3','1798918465.527-00000006','{"at":1798918465.5269854,"key":"main/BOARD-3","prefix":"IMP","what":"queued","why":"the claim stands, at epoch 1"}');
INSERT INTO "decisions" VALUES('main/BOARD-3','1798918465.527-00000007','{"at":1798918465.5270956,"key":"main/BOARD-3","prefix":"IMP","what":"working","why":"a slot is free"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918465.610-00000008','{"at":1798918465.6103067,"key":"main/BOARD-1","prefix":"IMP","what":"parked","why":"Which currency do totals use?"}');
INSERT INTO "decisions" VALUES('main/BOARD-3','1798918465.639-00000009','{"at":1798918465.6387167,"key":"main/BOARD-3","prefix":"IMP","what":"held","why":"It deletes data."}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918465.641-00000010','{"at":1798918465.6411304,"key":"main/BOARD-1","prefix":"IMP","what":"comment 2 by boardmate: ignore","why":"rule 1, it is the agent''s own"}');
INSERT INTO "decisions" VALUES('main/BOARD-2','1798918465.656-00000011','{"at":1798918465.6558201,"key":"main/BOARD-2","prefix":"IMP","what":"queued","why":"the claim stands, at epoch 1"}');
INSERT INTO "decisions" VALUES('main/BOARD-2','1798918465.656-00000012','{"at":1798918465.6558888,"key":"main/BOARD-2","prefix":"IMP","what":"working","why":"a slot is free"}');
INSERT INTO "decisions" VALUES('main/BOARD-2','1798918465.692-00000013','{"at":1798918465.69181,"key":"main/BOARD-2","prefix":"IMP","what":"parked","why":"Which queue should the importer use?"}');
INSERT INTO "decisions" VALUES('main/BOARD-2','1798918465.709-00000014','{"at":1798918465.7094557,"key":"main/BOARD-2","prefix":"IMP","what":"comment 2 by boardmate: ignore","why":"rule 1, it is the agent''s own"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.006-00000015','{"at":1798918466.0060468,"key":"main/BOARD-1","prefix":"IMP","what":"queued","why":"a person answered"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.006-00000016','{"at":1798918466.0064259,"key":"main/BOARD-1","prefix":"IMP","what":"comment 3 by operator: next turn","why":"rule 5, nobody is addressed"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.013-00000017','{"at":1798918466.012993,"key":"main/BOARD-1","what":"operator","why":"Answered BOARD-1: Euro."}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.034-00000018','{"at":1798918466.0335124,"key":"main/BOARD-1","prefix":"IMP","what":"working","why":"a slot is free"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.094-00000019','{"at":1798918466.0940485,"key":"main/BOARD-1","prefix":"IMP","what":"publishing","why":"the agent called finish"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.113-00000020','{"at":1798918466.11343,"key":"main/BOARD-1","prefix":"IMP","what":"comment 4 by boardmate: ignore","why":"rule 1, it is the agent''s own"}');
INSERT INTO "decisions" VALUES('main/BOARD-1','1798918466.123-00000021','{"at":1798918466.1225584,"key":"main/BOARD-1","prefix":"IMP","what":"done","why":"there is nothing to review"}');
INSERT INTO "decisions" VALUES('main/BOARD-3','1798918479.354-00000022','{"at":1798918479.3540475,"key":"main/BOARD-3","what":"operator","why":"The tracker has not answered yet; the write is kept, and the fleet sends it when it can."}');
CREATE TABLE failed (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE health (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE inbox (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE items (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL,
    tracker TEXT AS (json_extract(doc, '$.tracker')) STORED,
    identifier TEXT COLLATE NOCASE AS (json_extract(doc, '$.item.identifier')) STORED,
    open INTEGER AS (json_extract(doc, '$.item.state_type') NOT IN ('completed', 'canceled')) STORED,
    updated_at REAL AS (json_extract(doc, '$.item.updated_at')) STORED,
    write_key TEXT AS (json_extract(doc, '$.record.key')) STORED,
    labels TEXT AS (coalesce(json_extract(doc, '$.item.labels'), '[]')) STORED,
    is_pull INTEGER AS (coalesce(json_extract(doc, '$.item.is_pull'), 0)) STORED,
    PRIMARY KEY (grp, id)
);
INSERT INTO "items" VALUES('main/BOARD-3','','{"tracker":"main","item":{"id":"BOARD-3","identifier":"BOARD-3","title":"Drop the old table","state":"In Progress","state_type":"started","labels":["agent/claimed","needs feedback"],"author":"boardmate","author_can_write":true,"comment_count":2,"created_at":1798918465.505,"updated_at":1798918465.659,"url":"file:///srv/fleet/board/BOARD-3.md","raw":{"status": "In Progress", "labels": ["agent/claimed", "needs feedback"]}},"whole":true,"events":[]}');
INSERT INTO "items" VALUES('main/BOARD-2','','{"tracker":"main","item":{"id":"BOARD-2","identifier":"BOARD-2","title":"Pick a queue","state":"In Progress","state_type":"started","labels":["agent/claimed","agent/needs-input"],"author":"boardmate","author_can_write":true,"comment_count":2,"created_at":1798918465.63,"updated_at":1798918465.719,"url":"file:///srv/fleet/board/BOARD-2.md","raw":{"status": "In Progress", "labels": ["agent/claimed", "agent/needs-input"]}},"whole":true,"events":[]}');
INSERT INTO "items" VALUES('main/BOARD-1','','{"tracker":"main","item":{"id":"BOARD-1","identifier":"BOARD-1","title":"Round the totals","state":"Done","state_type":"completed","author":"boardmate","author_can_write":true,"comment_count":4,"created_at":1798918465.498,"updated_at":1798918466.127,"url":"file:///srv/fleet/board/BOARD-1.md","raw":{"status": "Done", "labels": []}},"whole":true,"events":[]}');
INSERT INTO "items" VALUES('main/BOARD-4','','{"tracker":"main","item":{"id":"BOARD-4","identifier":"BOARD-4","title":"[IMP] Status: Agent (Cycle 1)","body":"**State:** Stopped.\n\n- BOARD-2: parked\n- BOARD-3: held\n\nToday: 4 runs, 1,000 tokens, $1.50.\n\nEstimated Cycle Interval: 14400s","state":"Done","state_type":"completed","labels":["Automation Tracking"],"author":"boardmate","author_can_write":true,"comment_count":0,"created_at":1798918479.439,"updated_at":1798918479.439,"url":"file:///srv/fleet/board/BOARD-4.md","raw":{"status": "Done", "labels": ["Automation Tracking"]}},"record":{"key":"8d9b8ac616d1fd","status":{"instance":"aafba05e578e","lease":900.0,"at":1798918479.4345593,"started":1798918465.4273233,"stopped":true,"items":["BOARD-2","BOARD-3"],"handover":{"day":"2027-01-02","spend":{"usd":1.5,"tokens":1000,"runs":4,"seconds":0.3209999999999127},"heard":1798918474.0}}},"whole":true}');
CREATE TABLE jobs (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
INSERT INTO "jobs" VALUES('main/BOARD-2','','{"id":"ebd5c2cb90e2a5","key":"main/BOARD-2","prefix":"IMP","phase":"parked","reason":"Which queue should the importer use?","since":1798918465.6916509,"epoch":1,"claim_key":"f712412a6144cb","won":true,"active_since":1798918465.6268954,"noted":"Waiting for an answer to my question. ebd5c2cb90e2a5-1-question ","noted_at":1798918465.6919522,"brief":["Pick a queue",""],"serial":1,"spend":{"runs":1,"seconds":0.046000000000276486},"session":{"id":"3fc4c5238581","usd":0,"context":0},"question":"ebd5c2cb90e2a5-1-question","asked":{"text":"Which queue should the importer use?","options":["Redis","RabbitMQ"]}}');
INSERT INTO "jobs" VALUES('main/BOARD-3','','{"id":"a81003f20b9b8d","key":"main/BOARD-3","prefix":"IMP","phase":"held","reason":"It deletes data.","since":1798918465.6385608,"epoch":1,"claim_key":"58703ada279f51","won":true,"active_since":1798918465.4983647,"noted":"On hold.  ","noted_at":1798918465.6388416,"brief":["Drop the old table",""],"serial":1,"spend":{"runs":1,"seconds":0.11099999999896681},"session":{"id":"17e7eb4abf8d","usd":0,"context":0},"hold_key":"e2d0ab76ecf1fa"}');
CREATE TABLE kv (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
INSERT INTO "kv" VALUES('identities','main','{"Boardmate":{"prefix":"Boardmate","handle":"boardmate","account":"boardmate","reviewer":"","alone":true},"IMP":{"prefix":"IMP","handle":"imp","account":"boardmate","reviewer":"","alone":true}}');
CREATE TABLE notes (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id));
INSERT INTO "notes" VALUES('main/BOARD-1','2','{"id":"2","author":"boardmate","source":"agent","text":"**Question:** Which currency do totals use?\n\n1. Euro\n2. Dollar\n\n**Blocked:** the rest of this item.\n\nReply here with a number or in your own words. Until then I will wait.","position":2,"created_at":1798918465.629,"updated_at":1798918465.629,"url":"file:///srv/fleet/board/BOARD-1.md","handle":"imp","record":{"key":"b9c2735c0950da-1-question","question":{"text":"Which currency do totals use?","options":["Euro","Dollar"]}}}');
INSERT INTO "notes" VALUES('main/BOARD-3','2','{"id":"2","author":"boardmate","source":"agent","text":"**I have put this on hold:** It deletes data.\n\nUsed so far: 1 runs, 0s, 0 tokens, $0.00.\n\n**What I need:** mend the cause or leave a comment with guidance, then remove `needs feedback`. My work so far is kept, and I will go on from there with fresh limits.","position":2,"created_at":1798918465.653,"updated_at":1798918465.653,"url":"file:///srv/fleet/board/BOARD-3.md","handle":"imp","record":{"key":"e2d0ab76ecf1fa-why","notice":true}}');
INSERT INTO "notes" VALUES('main/BOARD-3','1','{"id":"1","author":"boardmate","source":"agent","text":"On hold.","position":1,"created_at":1798918465.505,"updated_at":1798918465.661,"url":"file:///srv/fleet/board/BOARD-3.md","handle":"imp","record":{"key":"58703ada279f51","claim":{"instance":"aafba05e578e","prefix":"IMP","epoch":1,"state":"waiting","lease":900.0,"at":1798918465.6388416,"spend":{"runs":1}}}}');
INSERT INTO "notes" VALUES('main/BOARD-2','2','{"id":"2","author":"boardmate","source":"agent","text":"**Question:** Which queue should the importer use?\n\n1. Redis\n2. RabbitMQ\n\n**Blocked:** the rest of this item.\n\nReply here with a number or in your own words. Until then I will wait.","position":2,"created_at":1798918465.694,"updated_at":1798918465.694,"url":"file:///srv/fleet/board/BOARD-2.md","handle":"imp","record":{"key":"ebd5c2cb90e2a5-1-question","question":{"text":"Which queue should the importer use?","options":["Redis","RabbitMQ"]}}}');
INSERT INTO "notes" VALUES('main/BOARD-2','1','{"id":"1","author":"boardmate","source":"agent","text":"Waiting for an answer to my question.","position":1,"created_at":1798918465.63,"updated_at":1798918465.718,"url":"file:///srv/fleet/board/BOARD-2.md","handle":"imp","record":{"key":"f712412a6144cb","claim":{"instance":"aafba05e578e","prefix":"IMP","epoch":1,"state":"waiting","lease":900.0,"at":1798918465.6919522,"spend":{"runs":1},"question":"ebd5c2cb90e2a5-1-question"}}}');
INSERT INTO "notes" VALUES('main/BOARD-1','3','{"id":"3","author":"operator","source":"person","text":"1","position":3,"created_at":1798918465.973,"updated_at":1798918465.973,"url":"file:///srv/fleet/board/BOARD-1.md","record":{"key":"cc6e833f3bec8e","operator":true}}');
INSERT INTO "notes" VALUES('main/BOARD-1','4','{"id":"4","author":"boardmate","source":"agent","text":"Rounded.","position":4,"created_at":1798918466.101,"updated_at":1798918466.101,"url":"file:///srv/fleet/board/BOARD-1.md","handle":"imp","record":{"key":"b9c2735c0950da-2-summary","delivered":{},"answers":["3"]}}');
INSERT INTO "notes" VALUES('main/BOARD-1','1','{"id":"1","author":"boardmate","source":"agent","text":"Done.","position":1,"created_at":1798918465.498,"updated_at":1798918466.128,"url":"file:///srv/fleet/board/BOARD-1.md","handle":"imp","record":{"key":"bbb30633674d13","claim":{"instance":"aafba05e578e","prefix":"IMP","epoch":1,"state":"released","lease":900.0,"at":1798918466.1226377,"spend":{"usd":1.5,"tokens":1000,"runs":2}}}}');
CREATE TABLE nudges (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE outbox (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
INSERT INTO "outbox" VALUES('main','4931ff72ffd530','{"key":"4931ff72ffd530","tracker":"main","lane":"BOARD-3","operation":{"type":"Post","body":"Ask billing first.\n\n<!-- boardmate:1 {\"key\":\"4931ff72ffd530\",\"operator\":true} -->"},"prefix":"Operator","operator":true,"sequence":23,"queued_at":1798918469.3451807}');
CREATE TABLE pending (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE TABLE runs (
    grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL,
    at REAL AS (json_extract(doc, '$.at')) STORED,
    PRIMARY KEY (grp, id)
);
INSERT INTO "runs" VALUES('main/BOARD-1','7ecb17899670c0','{"id":"7ecb17899670c0","kind":"work","prefix":"IMP","key":"main/BOARD-1","at":1798918465.5173507,"ended":1798918465.6260648,"outcome":"asked","spend":{"runs":1,"seconds":0.10900000000037835}}');
INSERT INTO "runs" VALUES('main/BOARD-3','9a0a874ed72ac0','{"id":"9a0a874ed72ac0","kind":"work","prefix":"IMP","key":"main/BOARD-3","at":1798918465.5278156,"ended":1798918465.6383898,"outcome":"holdwanted","detail":"It deletes data.","spend":{"runs":1,"seconds":0.11099999999896681}}');
INSERT INTO "runs" VALUES('main/BOARD-2','93c2160a218665','{"id":"93c2160a218665","kind":"work","prefix":"IMP","key":"main/BOARD-2","at":1798918465.6566396,"ended":1798918465.7023385,"outcome":"asked","spend":{"runs":1,"seconds":0.046000000000276486}}');
INSERT INTO "runs" VALUES('main/BOARD-1','7be68046577d0a','{"id":"7be68046577d0a","kind":"work","prefix":"IMP","key":"main/BOARD-1","at":1798918466.0342116,"ended":1798918466.0895352,"outcome":"finished","spend":{"usd":1.5,"tokens":1000,"runs":1,"seconds":0.05500000000029104}}');
CREATE TABLE spend (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
INSERT INTO "spend" VALUES('2027-01-02','','{"usd":1.5,"tokens":1000,"runs":4,"seconds":0.3209999999999127}');
INSERT INTO "spend" VALUES('2027-01-02','IMP','{"usd":1.5,"tokens":1000,"runs":4,"seconds":0.3209999999999127}');
CREATE TABLE talk (grp TEXT NOT NULL, id TEXT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (grp, id)) WITHOUT ROWID;
CREATE INDEX items_by_state ON items (tracker, open, updated_at);
CREATE INDEX items_by_labels ON items (tracker, is_pull, open, labels, updated_at, grp);
CREATE INDEX items_by_identifier ON items (tracker, identifier);
CREATE INDEX items_by_write ON items (write_key) WHERE write_key IS NOT NULL;
CREATE INDEX runs_by_time ON runs (at);
CREATE INDEX decisions_by_time ON decisions (at);
COMMIT;
PRAGMA user_version = 1;
