"""The part of JQL that the tests use."""

import re

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|>=|!=|[(),=]|[\w/-]+|\S')


class JqlError(Exception):
    pass


def compile_query(text, now, known_values):
    """Return a predicate on issues. `known_values` has the valid values of the fields that Jira validates."""
    tokens = _TOKEN.findall(re.sub(r"(?i)\s+order by key$", "", text))[::-1]

    def accept_token(expected):
        return bool(tokens) and tokens[-1].lower() == expected and tokens.pop()

    def read_word():
        if not tokens:
            raise JqlError("Error in the JQL Query: it ends too soon.")
        return re.sub(r"\\(.)", r"\1", tokens.pop().removeprefix('"').removesuffix('"')).lower()

    def parse_sequence(joiner, parse_operand, combine):
        parts = [parse_operand()]
        while accept_token(joiner):
            parts.append(parse_operand())
        return lambda issue: combine(predicate(issue) for predicate in parts)

    def parse_query():
        return parse_sequence("or", lambda: parse_sequence("and", parse_clause, all), any)

    def parse_clause():
        if accept_token("("):
            inner = parse_query()
            accept_token(")")
            return inner
        field, operator = read_word(), read_word()
        if field == "updated":
            start = (now - 60 * int(re.fullmatch(r"-(\d+)m", read_word())[1])) // 60 * 60
            return lambda issue: issue["updated"] >= start
        if field not in _FIELDS:
            raise JqlError(f"Field '{field}' does not exist or you do not have permission to view it.")
        is_list, values = accept_token("("), {read_word()}
        while is_list and accept_token(","):
            values.add(read_word())
        if is_list:
            accept_token(")")
        if unknown := values - {value.lower() for value in known_values.get(field, values)}:
            raise JqlError(f"The value '{unknown.pop()}' does not exist for the field '{field}'.")
        return lambda issue: bool(values & {value.lower() for value in _FIELDS[field](issue)}) != (operator == "!=")

    predicate = parse_query()
    if tokens:
        raise JqlError(f"Error in the JQL Query: expecting either 'OR' or 'AND' but got '{tokens[-1]}'.")
    return predicate


_FIELDS = {
    "project": lambda issue: [issue["key"].rpartition("-")[0]],
    "id": lambda issue: [issue["id"]],
    "labels": lambda issue: issue["labels"],
    "status": lambda issue: [issue["status"]],
    "statuscategory": lambda issue: [issue["category"]],
}
