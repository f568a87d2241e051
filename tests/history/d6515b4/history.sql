BEGIN TRANSACTION;
CREATE TABLE attempts (
            run INTEGER NOT NULL,
            ordinal INTEGER NOT NULL,
            test TEXT NOT NULL,
            outcome TEXT NOT NULL DEFAULT 'passed',
            number INTEGER NOT NULL DEFAULT 1,
            final INTEGER NOT NULL DEFAULT 1,
            cause TEXT NOT NULL DEFAULT '',
            started DOUBLE PRECISION NOT NULL,
            duration DOUBLE PRECISION NOT NULL,
            setup_duration DOUBLE PRECISION NOT NULL,
            worker TEXT NOT NULL,
            ranks INTEGER NOT NULL DEFAULT 1,
            memory BIGINT,
            gpu_model TEXT NOT NULL,
            gpu_memory TEXT,
            message TEXT NOT NULL DEFAULT '',
            details TEXT NOT NULL DEFAULT '',
            output TEXT NOT NULL DEFAULT '',
            properties TEXT NOT NULL DEFAULT '[]',
            PRIMARY KEY (run, ordinal)
        );
INSERT INTO "attempts" VALUES(1,0,'test_mixed.py::test_imports','passed',1,1,'',1.79860180401884865762e+09,6.9763309993504662998e-03,6.88079999235924333333e-04,'gw1',1,114688,'',NULL,'','','','[]');
INSERT INTO "attempts" VALUES(1,1,'test_mixed.py::test_errs','error',1,0,'',1.7986018040616021156e+09,1.9140499998684390448e-03,1.17176799994922475889e-03,'gw1',1,36864,'',NULL,'RuntimeError: no database','test_mixed.py:22: in broken
    def broken(): raise RuntimeError("no database")
                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   RuntimeError: no database','','[]');
INSERT INTO "attempts" VALUES(1,2,'test_mixed.py::test_crashes','failed',1,0,'crash',1.79860180406983137134e+09,6.73625099989294540137e-03,1.42035999488143716007e-04,'gw1',1,NULL,'',NULL,'worker gw1 was killed by SIGSEGV (Segmentation fault) during call','worker gw1 was killed by SIGSEGV (Segmentation fault) during call
------------------------------------ stacks ------------------------------------
Fatal Python error: Segmentation fault

Thread (most recent call first):
  File "/srv/project/test_mixed.py", line 26 in test_crashes','','[]');
INSERT INTO "attempts" VALUES(1,3,'test_mixed.py::test_flaky','failed',1,0,'',1.79860180409425973887e+09,2.24046199946315027773e-03,7.36922000214690342545e-04,'gw1',1,32768,'',NULL,'AssertionError: first try ￿0000￿dc80','test_mixed.py:32: in test_flaky
    assert was_seen, "first try \0\udc80"
E   AssertionError: first try ￿0000￿dc80
E   assert False','','[]');
INSERT INTO "attempts" VALUES(1,4,'test_mixed.py::test_measures','passed',1,1,'',1798601804.10238,2.97708200014312751591e-03,0.00208634200043889,'gw1',1,4096,'',NULL,'','','','[]');
INSERT INTO "attempts" VALUES(1,5,'test_mixed.py::test_xfails','xfailed',1,1,'',1.7986018041062297821e+09,6.03120000050694216042e-04,1.62915000146313104778e-04,'gw1',1,8192,'',NULL,'known','','','[]');
INSERT INTO "attempts" VALUES(1,6,'test_mixed.py::test_xpasses','xpassed',1,1,'',1.79860180410996985437e+09,6.84073000229545868933e-04,1.27850000353646464645e-04,'gw1',1,0,'',NULL,'mended','','','[]');
INSERT INTO "attempts" VALUES(1,7,'test_mixed.py::test_skips','skipped',1,1,'',1.79860180411117768291e+09,5.12841999807278625667e-04,1.54981000378029420971e-04,'gw1',1,4096,'',NULL,'not today','/srv/project/test_mixed.py:12: not today','','[]');
INSERT INTO "attempts" VALUES(1,8,'test_mixed.py::test_fails','failed',1,0,'',1.79860180411253380776e+09,1.70980599978065583854e-03,1.15306000225245952606e-04,'gw1',1,12288,'',NULL,'assert (1 + 1) == 3','test_mixed.py:10: in test_fails
    assert 1 + 1 == 3
E   assert (1 + 1) == 3','--- Captured stdout call ---
said before failing
','[]');
INSERT INTO "attempts" VALUES(1,9,'test_mixed.py::test_passes','passed',1,1,'',1.79860180401916790009e+09,6.03060649999861198011e-01,1.36905799990927334874e-03,'gw0',1,8192,'',NULL,'','','','[["owner","ops"]]');
INSERT INTO "attempts" VALUES(1,10,'test_mixed.py::test_errs','error',2,1,'',1.79860180464830541613e+09,2.0084269999642856419e-03,1.27194600008806446567e-03,'gw0',1,20480,'',NULL,'RuntimeError: no database','test_mixed.py:22: in broken
    def broken(): raise RuntimeError("no database")
                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   RuntimeError: no database','','[]');
INSERT INTO "attempts" VALUES(1,11,'test_mixed.py::test_crashes','failed',2,1,'crash',1.79860180468014264109e+09,7.62305399985052645206e-03,8.51537000016833189874e-04,'gw0',1,NULL,'',NULL,'worker gw0 was killed by SIGSEGV (Segmentation fault) during call','worker gw0 was killed by SIGSEGV (Segmentation fault) during call
------------------------------------ stacks ------------------------------------
Fatal Python error: Segmentation fault

Thread (most recent call first):
  File "/srv/project/test_mixed.py", line 26 in test_crashes','','[]');
INSERT INTO "attempts" VALUES(1,12,'test_mixed.py::test_flaky','passed',2,1,'',1.79860180470469331742e+09,1.77861500105791492387e-03,7.05221999851346481591e-04,'gw0',1,8192,'',NULL,'','','','[]');
INSERT INTO "attempts" VALUES(1,13,'test_mixed.py::test_fails','failed',2,1,'',1.79860180473314309121e+09,3.14861500010010786354e-03,7.9239600017899647355e-04,'gw0',1,8192,'',NULL,'assert (1 + 1) == 3','test_mixed.py:10: in test_fails
    assert 1 + 1 == 3
E   assert (1 + 1) == 3','--- Captured stdout call ---
said before failing
','[]');
INSERT INTO "attempts" VALUES(2,0,'test_long.py::test_before','passed',1,1,'',1.79860180530221867561e+09,1.51187500068772351369e-03,0.000618410000242875,'gw0',1,20480,'',NULL,'','','','[]');
INSERT INTO "attempts" VALUES(2,1,'test_long.py::test_waits','passed',1,1,'',1.79860180868368482592e+09,1.73080500007927184924e-03,5.96928999584633857011e-04,'gw0',1,24576,'',NULL,'','','','[]');
INSERT INTO "attempts" VALUES(2,2,'test_long.py::test_after','passed',1,1,'',1.79860180868902111046e+09,1.71896400024706963449e-03,6.41352999991795513778e-04,'gw1',1,24576,'',NULL,'','','','[]');
INSERT INTO "attempts" VALUES(3,0,'test_long.py::test_before','passed',1,1,'',1.79860180929313230513e+09,1.79397400097514037042e-03,6.4235500030918046832e-04,'gw0',1,12288,'',NULL,'','','','[]');
CREATE TABLE facts (
            name TEXT PRIMARY KEY,
            value TEXT NOT NULL,
            seen DOUBLE PRECISION NOT NULL
        );
INSERT INTO "facts" VALUES('start','"fork"',1.79860180475300717351e+09);
INSERT INTO "facts" VALUES('preload','{"forbidden":[],"files":{"test_mixed.py":["sortedcontainers","sortedcontainers.sortedlist","sortedcontainers.sortedset","sortedcontainers.sorteddict"]}}',1.79860180475384497642e+09);
CREATE TABLE findings (
            run INTEGER NOT NULL,
            ordinal INTEGER NOT NULL,
            kind TEXT NOT NULL,
            title TEXT NOT NULL,
            details TEXT NOT NULL,
            PRIMARY KEY (run, ordinal)
        );
INSERT INTO "findings" VALUES(1,0,'error','test_broken.py','ImportError while importing test module ''/srv/project/test_broken.py''.
Hint: make sure your test modules/packages have valid Python names.
Traceback:
../python/lib/python3.11/importlib/__init__.py:126: in import_module
    return _bootstrap._gcd_import(name[level:], package, level)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
test_broken.py:1: in <module>
    import no_such_module
E   ModuleNotFoundError: No module named ''no_such_module''');
INSERT INTO "findings" VALUES(1,1,'stale-waive','waives.txt:1: test_mixed.py::test_gone','');
CREATE TABLE gpu_profiles (
            test TEXT NOT NULL,
            gpu_model TEXT NOT NULL,
            seen DOUBLE PRECISION NOT NULL,
            peaks_1 TEXT NOT NULL,
            peaks_2 TEXT NOT NULL DEFAULT '',
            peaks_3 TEXT NOT NULL DEFAULT '',
            PRIMARY KEY (test, gpu_model)
        ) WITHOUT ROWID;
CREATE TABLE loads (
            run INTEGER NOT NULL,
            node TEXT NOT NULL,
            period BIGINT NOT NULL,
            figures TEXT NOT NULL,
            PRIMARY KEY (run, node, period)
        ) WITHOUT ROWID;
INSERT INTO "loads" VALUES(1,'',7194407216,'[1798601804.009083,1798601804.009083,0.0,{"slots":0.0},[14491648,24856813568],{}]');
INSERT INTO "loads" VALUES(1,'',7194407217,'[1798601804.009083,1798601804.275581,0.2664978504180908,{"":0.2664978504180908},[62009344,24856813568],{}]');
INSERT INTO "loads" VALUES(1,'',7194407218,'[1798601804.275581,1798601804.5342426,0.25866174697875977,{"":0.25866174697875977},[62009344,24856813568],{}]');
INSERT INTO "loads" VALUES(2,'',7194407221,'[1798601805.2972875,1798601805.2972875,0.0,{"slots":0.0},[0,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407222,'[1798601805.2972875,1798601805.5617466,0.26445913314819336,{"slots":0.0},[0,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407223,'[1798601805.5617466,1798601805.8195338,0.25778722763061523,{"slots":0.0},[0,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407224,'[1798601805.8195338,1798601806.0747895,0.25525569915771484,{"slots":0.0},[0,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407225,'[1798601806.0747895,1798601806.3303893,0.2555997371673584,{"slots":0.0},[0,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407226,'[1798601806.3303893,1798601806.5847461,0.25435686111450195,{"slots":0.0},[3153920,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407227,'[1798601806.5847461,1798601806.8385592,0.2538130283355713,{"slots":0.0},[3153920,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407228,'[1798601806.8385592,1798601807.0927467,0.25418758392333984,{"slots":0.0},[3153920,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407229,'[1798601807.0927467,1798601807.3466296,0.25388288497924805,{"slots":0.0},[3153920,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407230,'[1798601807.3466296,1798601807.600711,0.25408148765563965,{"slots":0.0},[3153920,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407231,'[1798601807.600711,1798601807.8557098,0.25499868392944336,{"slots":0.0},[3141632,24794804224],{}]');
INSERT INTO "loads" VALUES(2,'',7194407234,'[1798601808.6768975,1798601808.6768975,0.0,{"":0.0},[0,24803188736],{}]');
INSERT INTO "loads" VALUES(3,'',7194407237,'[1798601809.28726,1798601809.28726,0.0,{"slots":0.0},[0,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407238,'[1798601809.28726,1798601809.5530238,0.2657637596130371,{"slots":0.0},[3792896,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407239,'[1798601809.5530238,1798601809.811647,0.2586231231689453,{"slots":0.0},[3792896,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407240,'[1798601809.811647,1798601810.0676262,0.2559792995452881,{"slots":0.0},[3792896,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407241,'[1798601810.0676262,1798601810.3223784,0.25475215911865234,{"slots":0.0},[3792896,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407242,'[1798601810.3223784,1798601810.5781825,0.25580406188964844,{"slots":0.0},[3276800,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407243,'[1798601810.5781825,1798601810.8326926,0.25451016426086426,{"slots":0.0},[3276800,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407244,'[1798601810.8326926,1798601811.0873938,0.2547011375427246,{"slots":0.0},[3276800,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407245,'[1798601811.0873938,1798601811.3423653,0.2549715042114258,{"slots":0.0},[3276800,24806563840],{}]');
INSERT INTO "loads" VALUES(3,'',7194407246,'[1798601811.3423653,1798601811.597589,0.25522375106811523,{"slots":0.0},[0,24806563840],{}]');
CREATE TABLE metrics (
            id INTEGER PRIMARY KEY,
            name TEXT NOT NULL,
            value DOUBLE PRECISION NOT NULL,
            unit TEXT NOT NULL,
            labels TEXT NOT NULL,
            test TEXT NOT NULL,
            rank INTEGER,
            recorded DOUBLE PRECISION NOT NULL,
            git_commit TEXT,
            host TEXT NOT NULL,
            ci TEXT NOT NULL
        );
INSERT INTO "metrics" VALUES(1,'speed',1.5,'it/s','{"batch":8}','test_mixed.py::test_measures',NULL,1.79860180410486650464e+09,'abbbc19bbab28b7121e3ea9e8311b272029cd955','ci.invalid','{"slurm.id":"7"}');
CREATE TABLE muster_migrations (name TEXT PRIMARY KEY, applied DOUBLE PRECISION NOT NULL);
INSERT INTO "muster_migrations" VALUES('0001_runs_attempts_and_profiles',1.79860180399457025533e+09);
INSERT INTO "muster_migrations" VALUES('0002_metrics',1.79860180399489641184e+09);
INSERT INTO "muster_migrations" VALUES('0003_heartbeat',1.79860180399536848071e+09);
INSERT INTO "muster_migrations" VALUES('0004_loads_findings_and_sittings',1.79860180399613857273e+09);
CREATE TABLE profiles (
            test TEXT PRIMARY KEY,
            seen DOUBLE PRECISION NOT NULL,
            duration_1 DOUBLE PRECISION NOT NULL,
            duration_2 DOUBLE PRECISION,
            duration_3 DOUBLE PRECISION,
            setup_1 DOUBLE PRECISION NOT NULL,
            setup_2 DOUBLE PRECISION,
            setup_3 DOUBLE PRECISION,
            memory_1 BIGINT,
            memory_2 BIGINT,
            memory_3 BIGINT
        ) WITHOUT ROWID;
INSERT INTO "profiles" VALUES('test_long.py::test_after',1.7986018086983003617e+09,1.71896400024706963449e-03,NULL,NULL,6.41352999991795513778e-04,NULL,NULL,24576,NULL,NULL);
INSERT INTO "profiles" VALUES('test_long.py::test_before',1.7986018096053636074e+09,1.79397400097514037042e-03,1.51187500068772351369e-03,NULL,6.4235500030918046832e-04,0.000618410000242875,NULL,12288,20480,NULL);
INSERT INTO "profiles" VALUES('test_long.py::test_waits',1.7986018086983003617e+09,1.73080500007927184924e-03,NULL,NULL,5.96928999584633857011e-04,NULL,NULL,24576,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_crashes',1.79860180474898242956e+09,6.73625099989294540137e-03,NULL,NULL,1.42035999488143716007e-04,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_errs',1.79860180474898242956e+09,1.9140499998684390448e-03,NULL,NULL,1.17176799994922475889e-03,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_fails',1.79860180474898242956e+09,3.14861500010010786354e-03,1.70980599978065583854e-03,NULL,7.9239600017899647355e-04,1.15306000225245952606e-04,NULL,8192,12288,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_flaky',1.79860180474898242956e+09,1.77861500105791492387e-03,2.24046199946315027773e-03,NULL,7.05221999851346481591e-04,7.36922000214690342545e-04,NULL,8192,32768,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_imports',1.79860180432873606676e+09,6.9763309993504662998e-03,NULL,NULL,6.88079999235924333333e-04,NULL,NULL,114688,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_measures',1.79860180432873606676e+09,2.97708200014312751591e-03,NULL,NULL,0.00208634200043889,NULL,NULL,4096,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_passes',1.79860180464266562454e+09,6.03060649999861198011e-01,NULL,NULL,1.36905799990927334874e-03,NULL,NULL,8192,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_xfails',1.79860180432873606676e+09,6.03120000050694216042e-04,NULL,NULL,1.62915000146313104778e-04,NULL,NULL,8192,NULL,NULL);
INSERT INTO "profiles" VALUES('test_mixed.py::test_xpasses',1.79860180432873606676e+09,6.84073000229545868933e-04,NULL,NULL,1.27850000353646464645e-04,NULL,NULL,0,NULL,NULL);
CREATE TABLE runs (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL,
            started DOUBLE PRECISION NOT NULL,
            ended DOUBLE PRECISION,
            exit_code INTEGER,
            finished INTEGER NOT NULL DEFAULT 0,
            git_commit TEXT,
            labels TEXT NOT NULL,
            host TEXT NOT NULL,
            pid INTEGER NOT NULL,
            process_started DOUBLE PRECISION NOT NULL,
            settings TEXT NOT NULL,
            running TEXT NOT NULL DEFAULT '[]',
            test_count INTEGER NOT NULL,
            attempt_count INTEGER NOT NULL DEFAULT 0,
            text_size BIGINT NOT NULL DEFAULT 0
        , heartbeat DOUBLE PRECISION, load_count INTEGER NOT NULL DEFAULT 0, sittings TEXT NOT NULL DEFAULT '[]');
INSERT INTO "runs" VALUES(1,'0e457aa010386e7e11ab7cfadbb018ab',1.79860180399257731436e+09,1.79860180475558686257e+09,1,1,'abbbc19bbab28b7121e3ea9e8311b272029cd955','{"slurm.id":"7"}','ci.invalid',17,1798601802.81,'{"root":"/srv/project","directory":"/srv/project","arguments":["-pmuster","-q","--tb=short","--muster","--muster-workers=2","--muster-retries=1","--continue-on-collection-errors","--muster-waives=waives.txt","test_mixed.py","test_broken.py"],"prefix":"","start_mode":"fork","slots":2,"properties":{"muster.excused":"3350c6a4b7aec7f728ce94355474899a04d1e37198b5b19cfaee230cc2fa8190"},"gpus":{}}','[]',10,14,2374,NULL,3,'[[1798601803.8888905,1798601803.9925773,2]]');
INSERT INTO "runs" VALUES(2,'c44489920f236ea391aa8ffe9462a120',1.79860180528227090834e+09,1.79860180870425939562e+09,0,1,'abbbc19bbab28b7121e3ea9e8311b272029cd955','{"slurm.id":"7"}','ci.invalid',51,1798601807.63,'{"root":"/srv/project","directory":"/srv/project","arguments":["-pmuster","-q","--tb=short","--muster","--muster-workers=1","test_long.py"],"prefix":"","start_mode":"fork","slots":1,"properties":{},"gpus":{}}','[]',3,3,83,NULL,12,'[[1798601805.2359846,1798601805.282271,1],[1798601808.6146045,1798601808.6609428,2]]');
INSERT INTO "runs" VALUES(3,'03370c7596a52fb91aaeed304a73c9a6',1.79860180927105832099e+09,NULL,NULL,0,'abbbc19bbab28b7121e3ea9e8311b272029cd955','{"slurm.id":"7"}','ci.invalid',60,1798601808.24,'{"root":"/srv/project","directory":"/srv/project","arguments":["-pmuster","-q","--tb=short","--muster","--muster-workers=1","--muster-prefix=stage","test_long.py"],"prefix":"stage","start_mode":"fork","slots":1,"properties":{},"gpus":{}}','["test_long.py::test_waits"]',3,1,83,NULL,10,'[[1798601809.1960375,1798601809.2710583,1]]');
CREATE TABLE selections (run INTEGER PRIMARY KEY, tests TEXT NOT NULL);
INSERT INTO "selections" VALUES(1,'["test_mixed.py::test_passes","test_mixed.py::test_fails","test_mixed.py::test_skips","test_mixed.py::test_xfails","test_mixed.py::test_xpasses","test_mixed.py::test_errs","test_mixed.py::test_crashes","test_mixed.py::test_flaky","test_mixed.py::test_measures","test_mixed.py::test_imports"]');
INSERT INTO "selections" VALUES(2,'["test_long.py::test_before","test_long.py::test_waits","test_long.py::test_after"]');
INSERT INTO "selections" VALUES(3,'["test_long.py::test_before","test_long.py::test_waits","test_long.py::test_after"]');
COMMIT;
