"""Cargo, Go modules, Bundler and Composer."""

from runtime.cli.setup.toolchains.project import Project, Toolchain, get_table


def detect_cargo(project: Project) -> Toolchain | None:
    if not project.find_file("Cargo.toml"):
        return None
    if project.find_file("Cargo.lock"):
        return Toolchain("Cargo.lock", "cargo", "cargo fetch --locked", "cargo test")
    return Toolchain("Cargo.toml", "cargo", "cargo fetch", "cargo test")


def detect_go(project: Project) -> Toolchain | None:
    return Toolchain("go.mod", "go", "go mod download", "go test ./...") if project.find_file("go.mod") else None


def detect_bundler(project: Project) -> Toolchain | None:
    if not project.find_file("Gemfile"):
        return None
    verify = None
    if any(path.startswith("spec/") and path.endswith("_spec.rb") for path in project.paths):
        verify = "bundle exec rspec"
    elif any(path.startswith("test/") and path.endswith(".rb") for path in project.paths):
        if project.find_file("bin/rails"):
            verify = "bin/rails test"
        elif project.find_file("Rakefile"):
            verify = "bundle exec rake test"
    # The system's gem directory is read-only.
    setup = 'bundle config set --local path "$HOME/.cache/bundle" && bundle install'
    return Toolchain(project.find_file("Gemfile.lock") or "Gemfile", "bundle", setup, verify)


def detect_composer(project: Project) -> Toolchain | None:
    if not project.find_file("composer.json"):
        return None
    verify = None
    if "test" in get_table(project.parse_file("composer.json"), "scripts"):
        verify = "composer test"
    elif project.find_file("phpunit.xml", "phpunit.xml.dist"):
        verify = "vendor/bin/phpunit"
    source = project.find_file("composer.lock") or "composer.json"
    return Toolchain(source, "composer", "composer install --no-interaction", verify)
