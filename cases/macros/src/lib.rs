//! The attribute that declares a case of `pmucheck-cases`.

use proc_macro::TokenStream;
use quote::quote;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, ExprLit, FnArg, ItemFn, Lit, Meta, Token, parse_macro_input};

/// Registers a function as a case. Its doc comment is the claim, and its module gives the group.
///
/// Each option, `key` or `key = value`, calls that method of the architecture's `Definition`, which must be in scope.
#[proc_macro_attribute]
pub fn case(options: TokenStream, function: TokenStream) -> TokenStream {
    let options = parse_macro_input!(options with Punctuated::<Meta, Token![,]>::parse_terminated);
    let function = parse_macro_input!(function as ItemFn);
    let calls = options.iter().map(|option| match option {
        Meta::Path(key) => quote!(.#key()),
        Meta::NameValue(syn::MetaNameValue { path, value, .. }) => quote!(.#path(#value)),
        Meta::List(list) => quote!(.#list),
    });
    let (name, output, claim) = (&function.sig.ident, &function.sig.output, doc_comment(&function));
    if claim.is_empty() {
        let error = Error::new(name.span(), "a case needs a doc comment, which is its claim").into_compile_error();
        return quote!(#function #error).into();
    }
    let parameters = function.sig.inputs.iter().filter_map(|parameter| match parameter {
        FnArg::Typed(parameter) => Some(&parameter.ty),
        FnArg::Receiver(_) => None,
    });
    let line = name.span().unwrap().line() as u32;
    quote! {
        #function
        inventory::submit!(crate::case::Registration(|| {
            let definition = Definition::from(#name as fn(#(#parameters),*) #output) #(#calls)*;
            let source = pmucheck_guest::Source::new(file!(), #line);
            crate::Case::new(module_path!(), stringify!(#name), #claim, source, definition.into())
        }));
    }
    .into()
}

/// As one line.
fn doc_comment(function: &ItemFn) -> String {
    let comments = function.attrs.iter().filter(|attribute| attribute.path().is_ident("doc"));
    let lines = comments.filter_map(|comment| match &comment.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value().trim().to_owned()),
        _ => None,
    });
    lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}
