"""Prints how often memory finds a record from a paraphrase. The records and paraphrases are model-written."""

import tempfile
from pathlib import Path

import anyio

from runtime.state.memory import Decision, Memory

# question | answer | paraphrase of the question | search text
CASES = """
Which database should the service use? | Postgres, as we run it already. | What databases do we use for the services? | The service loses its database connection under load
Should failed uploads be retried? | Retry three times with backoff. | Do we retry a failing upload? | Uploading large files fails and is never retried
How should we authenticate API clients? | OAuth client credentials. | What authentication for API clients? | authentication
Where is the logging configuration stored? | In logging.toml. | Where do we store how logs are configured? | configure logs
Should we migrate the schema automatically? | No, an operator runs it. | Automatic schema migration? | Add a migration that renames a column of the schema
How long are sessions cached? | Ten minutes, in Redis. | How long do we cache a session? | Session caching returns stale users after logout
Which statuses count as closed? | Done and Cancelled. | Which status counts as closed? | status
Should commands have aliases? | No, one name each. | Should a command have an alias? | alias
Do we validate email addresses? | Only the syntax. | Email address validation? | Validation rejects addresses with a plus sign in the email
Should responses be compressed? | Gzip above 1 KB. | Do we want response compression? | compression
How do we encrypt backups? | With age, keys in the vault. | Which encryption for backups? | Backup encryption fails when the key is rotated
Which C++ standard do we target? | C++20. | Which standard of C++ is targeted? | c++
Which C# formatter do we run? | CSharpier. | What formatter is run on C#? | c#
Should deleted users be anonymized? | After thirty days. | Anonymization of users after deletion? | Deleting a user leaves their name in comments
How are dependencies updated? | Weekly, by a bot. | How do we update a dependency? | dependency update
Should notifications be batched? | One digest an hour. | Do we batch notifications? | Users get too many notifications; batch them
Which timezone do reports use? | UTC. | What timezone for reporting? | The weekly report shows the wrong timezone
Should pagination use cursors? | Yes, opaque cursors. | Do we paginate with a cursor? | paginate
Which branch do we deploy from? | The main branch. | Deployments come from which branch? | deployment
How are generated files reviewed? | They are collapsed in diffs. | How do we review a generated file? | generated files
Which database holds analytics events? | ClickHouse. | What database is holding analytics events? | Analytics events arrive twice in the database
Which port should the service use? | 8080. | What port do the services use? | service port
¿Qué colores usan los botones? | Verde. | ¿Qué color usan los botones? | botones
Quelle base de données pour les factures ? | MariaDB. | Quelle base de données pour la facture ? | facture
Welche Schriftart nutzen die Berichte? | Inter. | Welche Schriftart nutzen Berichte? | Bericht
Какую очередь использует сервис? | RabbitMQ. | Какую очередь использует наш сервис? | очередь
どのデータベースを使いますか | MySQL | どのデータベースを使う | データベース
日志应该保留多久 | 三十天 | 日志保留多久 | 日志
ใช้ฐานข้อมูลอะไร | Postgres | ใช้ฐานข้อมูลอะไรดี | ฐานข้อมูล
어떤 캐시 서버를 사용합니까 | Redis | 우리는 어떤 캐시 서버를 사용합니까 | 캐시
"""  # noqa: E501
UNRELATED_QUESTIONS = (
    "Which queue should the service use?",
    "Should failed payments be refunded?",
    "How are general files reviewed?",
    "Which C standard do we target?",
    "How long are invoices stored?",
    "Which timezone do servers use?",
    "Should requests be compressed?",
    "How do we encrypt cookies?",
    "どのフォントを選びますか",
    "Which branch do we release from?",
)


async def main(directory):
    cases = [line.split(" | ") for line in CASES.strip().splitlines()]
    misses = {"near": [], "search, first result": [], "search, any result": []}
    async with Memory(directory, watch=False) as memory:
        for question, answer, _, _ in cases:
            await memory.write(Decision(question=question, answer=answer))
        for question, _, paraphrase, search_text in cases:
            found_questions = [decision.question for decision in await memory.search("app", search_text)]
            if question not in [decision.question for decision in await memory.find_similar("app", paraphrase)]:
                misses["near"].append(paraphrase)
            if question not in found_questions[:1]:
                misses["search, first result"].append(search_text)
            if question not in found_questions:
                misses["search, any result"].append(search_text)
        false_matches = [question for question in UNRELATED_QUESTIONS if await memory.find_similar("app", question)]
    for label, missed_texts in misses.items():
        print(f"{label}: {len(cases) - len(missed_texts)} of {len(cases)} found; missed {missed_texts}")
    print(f"near, unrelated questions: {len(false_matches)} of {len(UNRELATED_QUESTIONS)} matched {false_matches}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        anyio.run(main, Path(temporary_directory))
