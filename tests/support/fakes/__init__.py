"""Stateful fakes of the services that tests cannot reach."""
