"""Each conformance check must fail on an in-memory client that has the defect which the check is about."""

import uuid
from functools import partial

import pytest
from msgspec.structs import replace

from runtime.api import Attachment, Change, Rejected, Traits, normalize_name
from runtime.domain.model.pulls import Checks
from runtime.testing import conformance, forge_conformance
from runtime.testing.clock import run_on_virtual_clock
from runtime.testing.memory import MemoryBoard
from tests.support.complete_client import CompleteClient


def map_result(transform):
    async def mutant(client, verb, *arguments, **options):
        return transform(await verb(*arguments, **options))

    return mutant


def map_arguments(transform):
    async def mutant(client, verb, *arguments):
        return await verb(*transform(client, *arguments))

    return mutant


def return_constant(value):
    async def mutant(*_, **__):
        return value

    return mutant


def fail_on_repeat():
    seen = set()

    async def mutant(client, verb, *arguments):
        if (key := repr(arguments)) in seen:
            raise Rejected("It was done already.")
        seen.add(key)
        return await verb(*arguments)

    return mutant


def replace_page(**transforms):
    return map_result(lambda page: replace(page, **{key: get_value(page) for key, get_value in transforms.items()}))


def omit_change(**fields):
    return map_arguments(lambda _, item, change: (item, replace(change, **fields)))


async def list_all_items(client, *_):
    return client.board.find()


async def overwrite_labels(client, verb, item, change):
    client.board.edit(item.id, labels=item.labels)
    return await verb(item, change)


async def match_label_case(client, verb, item, change):
    exact = tuple(label for label in change.remove_labels if label in client.board.item(item.id).labels)
    return await verb(item, replace(change, remove_labels=exact))


async def repost_comment(client, _, item_id, comment_id, body):
    client.board.delete_comment(item_id, comment_id)
    return await client.comment(item_id, body, "")


async def ignore_outline(client, _, item_id, body, change, edits, seen):
    client.board.say(item_id, body)
    return client.board.thread(item_id)


async def replace_parent(client, _, parent_id, child_id):
    client.board.parents[child_id] = parent_id


async def close_item(client, verb, item):
    await client.update(item, Change(state_type="completed"))


async def invent_missing_items(client, _, ids):
    return [client.board.items.get(each) or replace(client.board.find()[0], id=each) for each in ids]


async def never_create_labels(client, verb, extra, create):
    return await verb(extra, False)


async def create_labels_unasked(client, verb, extra, create):
    missing = await verb(extra, create)
    await verb(extra, True)
    return missing


async def open_second_pull(client, verb, branch, *arguments):
    client.board.pulls.clear()
    return await verb(branch, *arguments)


def use_current_head(client, pull_id, _):
    return pull_id, client.board.pull(pull_id).head


MUTATIONS = [
    ("candidates_can_be_fetched", "candidates", return_constant([])),
    ("candidates_can_be_fetched", "fetch", map_result(lambda items: items[:1])),
    ("fetch_keeps_the_order_asked", "fetch", map_arguments(lambda _, ids: [sorted(ids)])),
    ("fetch_leaves_out_missing_ids", "fetch", invent_missing_items),
    ("an_item_round_trips", "create", map_arguments(lambda _, draft, key: (replace(draft, title="Other"), key))),
    ("an_item_round_trips", "create", map_arguments(lambda _, draft, key: (replace(draft, body=draft.body[:-9]), key))),
    ("an_item_round_trips", "create", map_arguments(lambda _, draft, key: (replace(draft, labels=()), key))),
    ("title_and_body_can_be_edited", "update", omit_change(body=None)),
    ("title_and_body_can_be_edited", "update", map_result(lambda item: replace(item, uid=item.title))),
    ("an_update_can_be_repeated", "update", fail_on_repeat()),
    ("an_update_can_be_repeated", "update", omit_change(remove_labels=())),
    ("an_item_closes_and_reopens", "update", omit_change(state_type="completed")),
    ("an_item_closes_and_reopens", "candidates", list_all_items),
    ("items_are_found_by_state", "in_states", list_all_items),
    ("closed_items_are_listed", "list_closed_items", return_constant([])),
    ("an_acknowledgement_changes_no_state", "acknowledge", close_item),
    ("a_signed_comment_round_trips", "comment", map_arguments(lambda _, item, body, key: (item, body[:-9], key))),
    ("a_signed_comment_round_trips", "whoami", return_constant("someone")),
    ("comments_keep_their_order", "read", map_result(lambda thread: replace(thread, comments=thread.comments[::-1]))),
    ("comments_keep_their_order", "comment", map_result(lambda comment: replace(comment, position=0))),
    ("an_edit_keeps_id_and_position", "edit_comment", repost_comment),
    ("deleting_twice_succeeds", "delete_comment", fail_on_repeat()),
    ("deleting_twice_succeeds", "delete_comment", return_constant(None)),
    ("an_atomic_write_does_all_or_nothing", "comment_with", ignore_outline),
    ("recovery_keeps_its_bounds", "missed", map_arguments(lambda _, *arguments: (*arguments[:3], 1 << 20))),
    ("recovery_keeps_its_bounds", "missed", map_result(lambda missed: replace(missed, more=False))),
    ("a_link_to_another_site_is_no_attachment", "list_attachments", return_constant([Attachment(url="u", name="n")])),
    ("labels_ignore_case", "update", match_label_case),
    ("a_label_added_meanwhile_stays", "update", overwrite_labels),
    ("label_events_name_their_actor", "read", map_result(lambda thread: replace(thread, events=()))),
    ("label_events_name_their_actor", "whoami", return_constant("someone")),
    ("missing_labels_are_reported_until_created", "prepare_labels", never_create_labels),
    ("missing_labels_are_reported_until_created", "prepare_labels", create_labels_unasked),
    ("label_ids_are_stable", "list_label_ids", map_result(lambda ids: {name: [uuid.uuid4().hex] for name in ids})),
    ("label_ids_are_stable", "list_label_ids", return_constant({})),
    (
        "the_feed_starts_with_open_and_tracking_items",
        "changes",
        replace_page(items=lambda page: [item for item in page.items if item.open]),
    ),
    ("the_feed_shows_every_change", "changes", replace_page(comments=lambda page: ())),
    ("the_feed_shows_every_change", "changes", replace_page(items=lambda page: [i for i in page.items if i.open])),
    ("an_idle_feed_goes_quiet", "changes", replace_page(gaps=lambda page: ["1"])),
    ("an_unsigned_webhook_is_refused", "authentic", lambda *_: True),
    ("a_link_blocks_and_can_be_repeated", "link", fail_on_repeat()),
    ("a_link_blocks_and_can_be_repeated", "link", map_arguments(lambda _, item, __, other: (item, "blocks", other))),
    ("a_child_can_be_added_twice_and_keeps_its_parent", "add_child", replace_parent),
    ("a_child_can_be_added_twice_and_keeps_its_parent", "add_child", fail_on_repeat()),
    ("only_known_accounts_can_write", "can_write", return_constant(True)),
    ("only_known_accounts_can_write", "can_write", return_constant(False)),
    ("only_known_accounts_are_members", "is_member", return_constant(True)),
    ("only_known_accounts_are_members", "is_member", return_constant(False)),
    ("the_board_uid_is_stable", "get_board_uid", map_result(lambda _: uuid.uuid4().hex)),
    ("a_branch_has_one_pull_request", "open_pull", open_second_pull),
    ("a_branch_has_one_pull_request", "find_pull", return_constant(None)),
    (
        "a_draft_is_edited_and_marked_ready",
        "edit_pull",
        map_arguments(lambda _, pull_id, change: (pull_id, replace(change, is_draft=None))),
    ),
    ("a_review_and_its_threads_round_trip", "reply_to_thread", return_constant(None)),
    (
        "a_review_and_its_threads_round_trip",
        "reviews",
        map_result(lambda comments: [replace(comment, anchor=None) for comment in comments]),
    ),
    ("only_the_expected_head_is_merged", "merge_pull", map_arguments(use_current_head)),
    ("only_the_expected_head_is_merged", "update_branch", map_arguments(use_current_head)),
    ("checks_name_their_commit", "checks", return_constant(Checks("main"))),
    ("an_unprotected_branch_requires_no_check", "list_required_checks", return_constant(["test"])),
]
CHECKS = conformance.CHECKS | forge_conformance.CHECKS


def run_check(name, verb=None, mutant=None):
    async def run():
        client = CompleteClient(MemoryBoard())
        client.board.outsiders.add(normalize_name(conformance.Subject.unknown_account))
        if mutant:
            setattr(client, verb, partial(mutant, client, getattr(client, verb)))
            getattr(client, verb).__name__ = verb

        async def push_file(branch, path, text):
            return client.board.push(branch)

        subject = forge_conformance.Subject(client, Traits(label_setters="anyone"), timeout=1, push_file=push_file)
        results.append(await conformance.run_check(name, CHECKS[name], subject))

    results = []
    run_on_virtual_clock(run)
    return results[0]


def test_every_check_has_a_mutation():
    assert {name for name, _, _ in MUTATIONS} == CHECKS.keys()


@pytest.mark.parametrize("name", CHECKS)
def test_the_unmutated_client_passes(name):
    assert run_check(name) == conformance.Result(name, "passed")


@pytest.mark.parametrize(("name", "verb", "mutant"), MUTATIONS, ids=[f"{name}-{verb}" for name, verb, _ in MUTATIONS])
def test_the_check_detects_the_mutation(name, verb, mutant):
    assert run_check(name, verb, mutant).outcome == "failed"
