"""The code that the Slack and Discord fakes share, and a test harness for both."""
