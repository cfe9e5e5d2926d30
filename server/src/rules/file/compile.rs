//! Joins the documents of each domain, and compiles their rules.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;

use super::{
    ForwardAuth, RulesError, Source,
    document::{Document, RuleSpec, When},
    error::{Mistake, check_not_pasted},
    quota::Quotas,
    yaml::{self, At, Optional, Texts},
};
use crate::rules::{
    DEFAULT_DOMAIN, Domain, HeaderStyle, Rule, RuleSet,
    matching::{AttributeId, Conditions, Pattern, RuleSeed, Tree, Vocabulary, canonical_name},
    reference,
};

pub const MAX_NAME_CHARS: usize = 200;
/// More than a call can carry in one descriptor, and it bounds the depth of the matching tree.
const MAX_CONDITIONS: usize = 64;

impl RuleSet {
    /// Each file may be in either format.
    pub fn compile(sources: &[Source]) -> Result<Self, RulesError> {
        Self::compile_with(sources, reference::Settings::default())
    }

    /// `settings` applies to the files that are in the reference's format.
    pub fn compile_with(sources: &[Source], settings: reference::Settings) -> Result<Self, RulesError> {
        let mut drafts = IndexMap::<String, Draft>::new();
        let mut references = reference::Compiler::new(settings.into());
        for Source { name, bytes } in sources {
            let located = |mistake: Mistake| mistake.in_file(name);
            let text = yaml::decode(bytes).map_err(located)?;
            match reference::read_if_marked(name, &text).map_err(located)? {
                Some(config) => references.add(config)?,
                None => add_file(&mut drafts, name, &text).map_err(located)?,
            }
        }
        let finish = |(id, (name, draft)): (usize, (String, Draft))| {
            let domain = draft.finish(id, name.into())?;
            Ok((domain.name.clone(), domain))
        };
        let domains = drafts.into_iter().enumerate().map(finish).collect::<Result<_, _>>()?;
        references.finish(Self { domains, ..Self::default() })
    }
}

fn add_file<'a>(drafts: &mut IndexMap<String, Draft<'a>>, file: &'a str, text: &str) -> Result<(), Mistake> {
    let documents = yaml::parse_documents::<Document>(text).map_err(|mistake| mistake.noting_invisible(text))?;
    // A file that is being rewritten in place is empty for a moment, and must not then drop its limits.
    if documents.is_empty() || documents.iter().any(Document::is_blank) {
        return Err(Mistake { line: 1, message: format!("the file is empty of rules; {ADD_RULES}") });
    }
    for document in &documents {
        let domain = document.domain.0.as_ref().map_or(Ok(DEFAULT_DOMAIN), checked_name)?;
        let draft = drafts.entry(domain.to_owned()).or_insert_with(|| Draft::new(file));
        draft.add_document(document, &Origin { domain, file, text })?;
    }
    Ok(())
}

const ADD_RULES: &str = "add a `rules:` list, or `rules: []` to limit nothing";

struct Origin<'file, 'a> {
    domain: &'a str,
    file: &'file str,
    text: &'a str,
}

/// A field of a whole domain, with the file that sets it.
struct Setting<'file, T>(Option<(T, &'file str)>);

impl<'file, T: PartialEq> Setting<'file, T> {
    fn read<Spec>(
        &mut self,
        name: &str,
        field: &Optional<Spec>,
        file: &'file str,
        compile: impl FnOnce(&At<Spec>) -> Result<T, Mistake>,
    ) -> Result<(), Mistake> {
        let Some(value) = field.0.as_ref().map(compile).transpose()? else { return Ok(()) };
        if let Some((_, other)) = self.0.as_ref().filter(|(earlier, _)| *earlier != value) {
            field.refuse(format!("{other} sets other `{name}` for this domain; set them in one place"))?;
        }
        self.0 = Some((value, file));
        Ok(())
    }

    fn value(self) -> Option<T> {
        self.0.map(|(value, _)| value)
    }
}

/// A domain that more files may still add to.
struct Draft<'file> {
    first_file: &'file str,
    has_rules_list: bool,
    headers: Setting<'file, HeaderStyle>,
    shard_by: Setting<'file, AttributeId>,
    forward_auth: Setting<'file, ForwardAuth>,
    vocabulary: Vocabulary,
    /// Each with its own header style, if it has one.
    rules: Vec<(Rule, Option<HeaderStyle>)>,
    conditions: Vec<Conditions>,
    exempt: Vec<Conditions>,
    defined_at: HashMap<Arc<str>, (&'file str, u64)>,
}

impl<'file> Draft<'file> {
    fn new(first_file: &'file str) -> Self {
        Self {
            first_file,
            has_rules_list: false,
            headers: Setting(None),
            shard_by: Setting(None),
            forward_auth: Setting(None),
            vocabulary: Vocabulary::new(),
            rules: Vec::new(),
            conditions: Vec::new(),
            exempt: Vec::new(),
            defined_at: HashMap::default(),
        }
    }

    fn add_document(&mut self, document: &Document, origin: &Origin<'file, '_>) -> Result<(), Mistake> {
        self.headers.read("headers", &document.headers, origin.file, |style| Ok(style.value.0))?;
        self.shard_by.read("shard_by", &document.shard_by, origin.file, |name| {
            Ok(self.vocabulary.present(checked_attribute(&At { value: &name.value, line: name.line })?))
        })?;
        self.forward_auth
            .read("forward_auth", &document.forward_auth, origin.file, |spec| ForwardAuth::new(spec, origin.text))?;
        for when in &document.exempt {
            let conditions = self.when(when, origin.text)?;
            self.exempt.push(conditions);
        }
        self.has_rules_list |= document.rules.is_some();
        document.rules.iter().flatten().try_for_each(|rule| self.add_rule(&rule.value, origin))
    }

    fn add_rule(&mut self, spec: &RuleSpec, origin: &Origin<'file, '_>) -> Result<(), Mistake> {
        let name: Arc<str> = checked_name(&spec.name)?.into();
        if let Some((file, line)) = self.defined_at.insert(name.clone(), (origin.file, spec.name.line)) {
            let message = format!("duplicate rule name `{name}`, already used at {file}:{line}; rename one of them");
            return Err(spec.name.mistake(message));
        }
        let (per, without) = (attribute_names(&spec.per, origin.text)?, attribute_names(&spec.without, origin.text)?);
        let tested = spec.when.get().into_iter().flat_map(When::keys).map(|name| canonical_name(name));
        if let Some(name) = tested.chain(per.iter().copied()).find(|name| without.contains(name)) {
            spec.without.refuse(format!("the rule can never apply: it needs `{name}` both present and absent"))?;
        }

        let per: Vec<_> = per.iter().map(|name| self.vocabulary.counted(name)).collect();
        let mut conditions =
            spec.when.0.as_ref().map(|when| self.when(when, origin.text)).transpose()?.unwrap_or_default();
        conditions.required.extend(per.iter().map(|&attribute| vec![attribute]));
        conditions.absent.extend(without.iter().map(|name| self.vocabulary.present(name)));
        self.conditions.push(conditions);

        let quotas = Quotas::new(spec)?;
        let overridden = spec.overrides.iter().map(|each| self.when(&each.value.when, origin.text));
        let overridden = Tree::new(overridden.collect::<Result<_, _>>()?);
        let rule = Rule {
            id: self.rules.len(),
            seed: RuleSeed::new(origin.domain, &name),
            name,
            headers: HeaderStyle::default(),
            on_store_failure: spec.on_store_failure.word().unwrap_or_default(),
            shadow: spec.shadow.get() == Some(&true),
            jitter: spec.jitter.get().map(|percent| percent.0).unwrap_or_default(),
            accuracy: spec.accuracy.word().unwrap_or_default(),
            algorithm: quotas.algorithm,
            per,
            allowance: quotas.own,
            overrides: quotas.overrides,
            overridden,
            cost: spec.cost.get().map(|cost| cost.0),
            charge: spec.charge.word().unwrap_or_default(),
        };
        self.rules.push((rule, spec.headers.word()));
        Ok(())
    }

    fn when(&mut self, when: &At<When>, text: &str) -> Result<Conditions, Mistake> {
        if !(1..=MAX_CONDITIONS).contains(&when.value.len()) {
            return Err(
                when.mistake(format!("name 1 to {MAX_CONDITIONS} attributes to match here, like {{plan: pro}}"))
            );
        }
        let mut conditions = Conditions::default();
        for (name, values) in &when.value {
            let fact = |value: &At<&str>| {
                let name = checked_attribute(&At { value: name, line: value.line })?;
                let pattern = check_not_pasted(value.value).and_then(|()| Pattern::parse(name, value.value));
                let pattern = pattern.map_err(|message| value.mistake(message))?;
                Ok(self.vocabulary.fact(name, pattern))
            };
            conditions.required.push(values.read(text)?.iter().map(fact).collect::<Result<_, Mistake>>()?);
        }
        Ok(conditions)
    }

    fn finish(mut self, id: usize, name: Arc<str>) -> Result<Domain, RulesError> {
        if !self.has_rules_list {
            return Err(RulesError::in_file(self.first_file, format!("the domain `{name}` has no rules; {ADD_RULES}")));
        }
        self.vocabulary.seal();
        let domain_style = self.headers.value();
        if let Some((attribute, file)) = self.shard_by.0
            && !self.rules.is_empty()
            && !self.rules.iter().any(|(rule, _)| rule.per.contains(&attribute))
        {
            return Err(RulesError::in_file(
                file,
                "no rule has the `shard_by` attribute in its `per`; name one that does, or remove it",
            ));
        }
        let styled =
            |(rule, style): (Rule, Option<_>)| Rule { headers: style.or(domain_style).unwrap_or_default(), ..rule };
        Ok(Domain {
            id,
            name,
            rules: self.rules.into_iter().map(styled).collect(),
            forward_auth: self.forward_auth.value().unwrap_or_default(),
            shard_by: self.shard_by.value(),
            vocabulary: self.vocabulary,
            applicable: Tree::new(self.conditions),
            exempt: Tree::new(self.exempt),
            reference: None,
        })
    }
}

/// Names go into headers, labels and logs. The metrics exporter does not escape backslashes faithfully.
fn checked_name(name: &At<String>) -> Result<&str, Mistake> {
    check_not_pasted(&name.value).map_err(|message| name.mistake(message))?;
    let is_plain = !name.value.contains(|c: char| c.is_control() || c == '\\');
    if is_plain && (1..=MAX_NAME_CHARS).contains(&name.value.chars().count()) {
        return Ok(&name.value);
    }
    Err(name.mistake(format!("a name has 1 to {MAX_NAME_CHARS} characters, and no backslash or control character")))
}

pub(super) fn checked_attribute<'a>(name: &At<&'a str>) -> Result<&'a str, Mistake> {
    check_not_pasted(name.value).map_err(|message| name.mistake(message))?;
    if name.value.is_empty() || name.value.contains(|c: char| c == ',' || c.is_whitespace()) {
        let message =
            format!("`{}` is not one attribute's name; write several as a list, like [tenant, model]", name.value);
        return Err(name.mistake(message));
    }
    Ok(canonical_name(name.value))
}

/// Sorted and distinct.
fn attribute_names<'a>(field: &'a Optional<Texts>, text: &'a str) -> Result<Vec<&'a str>, Mistake> {
    let Some(names) = field.get() else { return Ok(Vec::new()) };
    let mut names = names.read(text)?.iter().map(checked_attribute).collect::<Result<Vec<_>, _>>()?;
    names.sort_unstable();
    names.dedup();
    if names.len() > MAX_CONDITIONS {
        field.refuse(format!("name at most {MAX_CONDITIONS} attributes here"))?;
    }
    Ok(names)
}
