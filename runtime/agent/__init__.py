"""What an actor is given, and one run of an agent.

- `context`, `services`: the API of an actor kind, and the state owners that it may use.
- `run_loop`, `slot`, `background_task`: how an actor gets a slot for a run, and retries it.
- `run_steps`, `run_driver`: a run's hooks, its turns and timeouts, and the cause of its failure.
- `run`: the state of one run, as its executor and its tools see it. It owns a `run_account` (spend), a `traffic`
  listener (model calls and hosts) and a `prompt_builder`.
- `tools`, `mcp_*`, `tool_client`: the tools that an agent calls, and their transport.
- `job_context`, `job_messages`: a read-only job, and the messages that ask its worker to update it.

It may import `runtime.tracker` and the layers below that, and no actor or adapter.
"""
