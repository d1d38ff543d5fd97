"""Checks a recipe against the columns that sites have registered, before anyone approves it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from potluck.core.errors import InputError, suggest
from potluck.core.run_warnings import warn
from potluck.data.rows import normalize_name
from potluck.data.sites import COMMON_TEST
from potluck.engine.recipes.compatibility import check_asked_sites
from potluck.engine.recipes.recipe import Recipe
from potluck.network.protocol import Offer
from potluck.tasks.base import CheckedColumns
from potluck.tasks.checks.headers import (
    SiteFault,
    SourceHeader,
    find_column_faults,
    find_type_mismatches,
)
from potluck.tasks.checks.steps import first_fault_by_site, refuse
from potluck.tasks.preparation.preparation import Preparation
from potluck.tasks.preparation.settings import TEST_SOURCE


@dataclass
class SchemaComparison:
    """The result of comparing a recipe with the columns that its sites have registered."""

    headers: list[SourceHeader] = field(default_factory=list)
    """The columns of each of the sites' sources, as `[prepare]` leaves them."""
    faults: list[SiteFault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_schemas(
    recipe: Recipe, sites: Sequence[str], offers: Sequence[Offer]
) -> list[SourceHeader]:
    """Refuse a recipe that must fail on these sites or their columns, and warn of doubtful ones.

    A fault at a site that the run's quorum can do without gives only a warning. Return the columns
    of each of the sites' sources, as `[prepare]` leaves them.
    """
    if recipe.federation.checks_only and not recipe.data_checks:
        raise InputError("This task names no columns to check across sites. Leave out --check.")
    if not (recipe.federation.checks_only or recipe.federation.evaluates):
        # A run with a quorum may be waiting for sites that have yet to join.
        check_asked_sites(recipe, max(len(sites), recipe.federation.quorum or 0))
    _check_prepared_sites(recipe, sites, {offer.site for offer in offers})
    compared = compare_schemas(recipe, sites, offers)
    for warning in compared.warnings:
        warn(warning)
    faulty = first_fault_by_site(compared.faults)
    if not recipe.federation.tolerates_bad_data(len(sites) - len(faulty)):
        refuse(compared.faults)
    for site, text in faulty.items():
        warn(f"The run will do without site {site!r}, as its quorum allows. {text}")
    return compared.headers


def compare_schemas(
    recipe: Recipe, sites: Sequence[str], offers: Sequence[Offer]
) -> SchemaComparison:
    """Compare the sites' registered columns with each other, and with what the recipe needs."""
    offered = {(offer.site, offer.name): offer for offer in offers}
    compared = SchemaComparison()
    for group in recipe.groups or [None]:
        own, members = recipe.of(group), [s for s in sites if recipe.group_of(s) == group]
        dataset, traits = own.data.dataset or "", own.task.task_traits()
        if strangers := [site for site in members if (site, dataset) not in offered]:
            raise InputError(f"No site {strangers[0]!r} has a dataset {dataset!r}.")
        found = []
        for site in members:
            try:
                found += list(_prepared_headers(own, offered[site, dataset]))
            except InputError as error:
                compared.faults.append(SiteFault(site, str(error)))
        checked = traits.checked_columns or CheckedColumns(inputs=())
        needed = replace(checked, labels=[*checked.labels, *traits.required_columns])
        compared.faults += find_column_faults(found, needed, traits.held_out_columns)
        compared.warnings += find_type_mismatches(found, checked)
        compared.headers += found
    return compared


def _check_prepared_sites(recipe: Recipe, asked: Sequence[str], known: set[str]) -> None:
    """Refuse steps for a site that nobody knows, since the site that was meant would lack them."""
    names = {*asked, *known, *(recipe.data.sites or ())}
    if recipe.data.test or isinstance(recipe.data.validation, str) or COMMON_TEST in asked:
        names.add(TEST_SOURCE)
    for site in recipe.prepare.sites if recipe.prepare else ():
        problem = f"prepare.sites names {site!r}, but the run asks no such site."
        if site not in names and not recipe.federation.quorum:
            raise InputError(f"{problem} {suggest(site, asked)}")
        if site not in asked and site != TEST_SOURCE:
            warn(problem)


def _prepared_headers(recipe: Recipe, offer: Offer) -> Iterator[SourceHeader]:
    """Yield the columns of each part of a site's dataset, without the one in `data.group`."""
    preparation, person = Preparation.at(offer.site, recipe.prepare), recipe.data.group
    for part, registered in offer.parts.items():
        where = f"The {part} part of {offer.name!r} at {offer.site}"
        try:
            types = preparation.apply_to_schema(registered)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        others = {
            n: t for n, t in types.items() if normalize_name(n) != normalize_name(person or "")
        }
        if person and part == "train" and len(others) == len(types):
            raise InputError(
                f"{where} has no column {person!r} for data.group. {suggest(person, types)}"
            )
        is_test_site = offer.site in recipe.data.test_only
        yield SourceHeader(offer.site, "test" if is_test_site else part, others)
