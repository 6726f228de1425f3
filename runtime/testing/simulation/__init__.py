"""Owns the seeded simulation of fleets under faults, on a virtual clock. May import all but `cli`."""

from runtime.testing.simulation.engine import Result, run_scenario
from runtime.testing.simulation.scenario import Faults, Scenario, build_fleet_scenario, build_random_scenario

__all__ = ["Faults", "Result", "Scenario", "build_fleet_scenario", "build_random_scenario", "run_scenario"]
